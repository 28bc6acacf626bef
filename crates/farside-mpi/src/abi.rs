//! The three MPI ABIs. They differ in the width of a handle and in the values of the constants.

use std::ffi::CStr;

/// The ABI of a host MPI library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abi {
    /// Handles are `int`s.
    Mpich,
    /// Handles are the addresses of objects.
    OpenMpi,
    /// The standard ABI of MPI 5: handles are pointers, and predefined handles are small numbers.
    Standard,
}

/// An MPI handle of any kind, widened to a register. A handle that the program passes as an
/// argument must go through [`Self::masked`] before it is compared or looked up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Abi {
    pub fn handle_bytes(self) -> usize {
        if self == Self::Mpich { 4 } else { 8 }
    }
}

/// Defines `Constants`. Each row lists the values for MPICH, Open MPI and the standard ABI, in that
/// order. Open MPI's handles are given as the symbols of its predefined objects.
macro_rules! constants {
    (numbers { $($number:ident = $values:expr;)* } handles { $($handle:ident = $mpich:literal, $symbol:literal, $standard:literal;)* }) => {
        /// The constants of one ABI, named as in the standard but without `MPI_`.
        #[expect(non_snake_case, reason = "they are the standard's names")]
        pub struct Constants {
            $(pub $number: i32,)*
            $(pub $handle: Handle,)*
        }

        impl Constants {
            /// `address_of` looks up the symbol of one of Open MPI's predefined objects.
            pub fn of(abi: Abi, address_of: impl Fn(&CStr) -> Option<usize>) -> Option<Self> {
                let handle = |mpich, symbol, standard| match abi {
                    Abi::Mpich => Some(Handle(mpich)),
                    Abi::OpenMpi => address_of(symbol).map(Handle),
                    Abi::Standard => Some(Handle(standard)),
                };
                Some(Self { $($number: $values[abi as usize],)* $($handle: handle($mpich, $symbol, $standard)?,)* })
            }

            /// Each constant's name, and its value as a C expression.
            #[cfg(test)]
            fn in_c(abi: Abi) -> Vec<(&'static str, String)> {
                vec![
                    $((stringify!($number), $values[abi as usize].to_string()),)*
                    $((stringify!($handle), [$mpich.to_string(), format!("&{}", $symbol.to_string_lossy()), $standard.to_string()][abi as usize].clone()),)*
                ]
            }
        }
    };
}

constants! {
    numbers {
        PROC_NULL = [-1, -2, -3];
        UNDEFINED = [-32766, -32766, -32766];
        ANY_SOURCE = [-2, -1, -1];
        ANY_TAG = [-1, -1, -2];
        LOCK_EXCLUSIVE = [234, 1, 301];
        LOCK_SHARED = [235, 2, 302];
        MODE_NOCHECK = [1024, 1, 1024];
        MODE_NOPRECEDE = [8192, 2, 2048];
        MODE_NOPUT = [4096, 4, 4096];
        MODE_NOSTORE = [2048, 8, 8192];
        MODE_NOSUCCEED = [16384, 16, 16384];
        WIN_BASE = [0x6600_0001, 7, 601];
        WIN_SIZE = [0x6600_0003, 8, 603];
        WIN_DISP_UNIT = [0x6600_0005, 9, 602];
        WIN_CREATE_FLAVOR = [0x6600_0007, 10, 604];
        WIN_MODEL = [0x6600_0009, 11, 605];
        WIN_FLAVOR_CREATE = [1, 1, 311];
        WIN_FLAVOR_ALLOCATE = [2, 2, 312];
        WIN_FLAVOR_DYNAMIC = [3, 3, 313];
        WIN_FLAVOR_SHARED = [4, 4, 314];
        WIN_UNIFIED = [2, 0, 321];
        COMBINER_NAMED = [1, 0, 101];
        COMBINER_DUP = [2, 1, 102];
        COMBINER_CONTIGUOUS = [3, 2, 103];
        COMBINER_VECTOR = [4, 3, 104];
        COMBINER_HVECTOR = [6, 5, 105];
        COMBINER_INDEXED = [7, 6, 106];
        COMBINER_HINDEXED = [9, 8, 107];
        COMBINER_INDEXED_BLOCK = [10, 9, 108];
        COMBINER_HINDEXED_BLOCK = [19, 18, 109];
        COMBINER_STRUCT = [12, 11, 110];
        COMBINER_SUBARRAY = [13, 12, 111];
        COMBINER_DARRAY = [14, 13, 112];
        COMBINER_F90_REAL = [15, 14, 113];
        COMBINER_F90_COMPLEX = [16, 15, 114];
        COMBINER_F90_INTEGER = [17, 16, 115];
        COMBINER_RESIZED = [18, 17, 116];
        ORDER_C = [56, 0, 12];
        DISTRIBUTE_BLOCK = [121, 0, 17];
        DISTRIBUTE_NONE = [123, 2, 16];
        DISTRIBUTE_DFLT_DARG = [-49767, -1, 19];
        ERR_BUFFER = [1, 1, 1];
        ERR_COUNT = [2, 2, 2];
        ERR_TYPE = [3, 3, 3];
        ERR_RANK = [6, 6, 6];
        ERR_GROUP = [8, 9, 9];
        ERR_OP = [9, 10, 10];
        ERR_ARG = [12, 13, 13];
        ERR_TRUNCATE = [14, 15, 15];
        ERR_OTHER = [15, 16, 16];
        ERR_NO_MEM = [34, 39, 39];
        ERR_WIN = [45, 53, 56];
        ERR_BASE = [46, 24, 24];
        ERR_LOCKTYPE = [47, 37, 37];
        ERR_RMA_SYNC = [50, 47, 50];
        ERR_SIZE = [51, 49, 52];
        ERR_DISP = [52, 26, 26];
        ERR_ASSERT = [53, 22, 22];
        ERR_RMA_RANGE = [55, 68, 48];
        ERR_RMA_ATTACH = [56, 69, 46];
        ERR_RMA_FLAVOR = [58, 70, 57];
    }
    handles {
        REQUEST_NULL = 0x2c00_0000, c"ompi_request_null", 0x180;
        COMM_WORLD = 0x4400_0000, c"ompi_mpi_comm_world", 0x101;
        COMM_SELF = 0x4400_0001, c"ompi_mpi_comm_self", 0x102;
        COMM_NULL = 0x0400_0000, c"ompi_mpi_comm_null", 0x100;
        INFO_NULL = 0x1c00_0000, c"ompi_mpi_info_null", 0x130;
        WIN_NULL = 0x2000_0000, c"ompi_mpi_win_null", 0x110;
        GROUP_NULL = 0x0800_0000, c"ompi_mpi_group_null", 0x108;
        DATATYPE_NULL = 0x0c00_0000, c"ompi_mpi_datatype_null", 0x200;
        BYTE = 0x4c00_010d, c"ompi_mpi_byte", 0x247;
        INT64_T = 0x4c00_083a, c"ompi_mpi_int64_t", 0x258;
        ERRORS_ARE_FATAL = 0x5400_0000, c"ompi_mpi_errors_are_fatal", 0x141;
        ERRORS_RETURN = 0x5400_0001, c"ompi_mpi_errors_return", 0x143;
        SUM = 0x5800_0003, c"ompi_mpi_op_sum", 0x21;
        PROD = 0x5800_0004, c"ompi_mpi_op_prod", 0x24;
        MIN = 0x5800_0002, c"ompi_mpi_op_min", 0x22;
        MAX = 0x5800_0001, c"ompi_mpi_op_max", 0x23;
        LAND = 0x5800_0005, c"ompi_mpi_op_land", 0x30;
        LOR = 0x5800_0007, c"ompi_mpi_op_lor", 0x31;
        LXOR = 0x5800_0009, c"ompi_mpi_op_lxor", 0x32;
        BAND = 0x5800_0006, c"ompi_mpi_op_band", 0x28;
        BOR = 0x5800_0008, c"ompi_mpi_op_bor", 0x29;
        BXOR = 0x5800_000a, c"ompi_mpi_op_bxor", 0x2a;
        MINLOC = 0x5800_000b, c"ompi_mpi_op_minloc", 0x38;
        MAXLOC = 0x5800_000c, c"ompi_mpi_op_maxloc", 0x39;
        REPLACE = 0x5800_000d, c"ompi_mpi_op_replace", 0x3c;
        NO_OP = 0x5800_000e, c"ompi_mpi_op_no_op", 0x3d;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    /// `FARSIDE_TEST_HOSTS` may list more compilers, each with its launcher after a comma.
    #[test]
    fn the_constants_match_the_headers() {
        let more = std::env::var("FARSIDE_TEST_HOSTS").unwrap_or_default();
        let more = more.split(';').filter_map(|host| Some(host.split_once(',')?.0));
        for compiler in ["mpicc.mpich", "mpicc.openmpi"].into_iter().chain(more) {
            let mut text = "#include <mpi.h>\n#include <stdio.h>\n\
                #define SAME(name, value) if ((long)(MPI_##name) != (long)(value)) puts(#name);\n\
                int main(void) {\n"
                .to_owned();
            for (condition, abi) in [
                ("if defined MPI_ABI_VERSION", Abi::Standard),
                ("elif defined OPEN_MPI", Abi::OpenMpi),
                ("else", Abi::Mpich),
            ] {
                text += &format!(
                    "#{condition}\nif (sizeof(MPI_Win) != {}) puts(\"width\");\n",
                    abi.handle_bytes()
                );
                text.extend(
                    Constants::in_c(abi)
                        .iter()
                        .map(|(name, value)| format!("SAME({name}, {value})\n")),
                );
            }
            text += "#endif\nputs(\"same\");\n}\n";
            let directory = tempfile::tempdir().unwrap();
            std::fs::write(directory.path().join("same.c"), text).unwrap();
            let script = format!("{compiler} -Wall -Wextra -Werror same.c && ./a.out");
            let output =
                Command::new("sh").args(["-c", &script]).current_dir(&directory).output().unwrap();
            assert_eq!(output.stdout, b"same\n", "{compiler}: {output:?}");
        }
    }
}
