//! Finding the program's MPI library, and calling it.

use crate::abi::{Abi, Constants, Handle};
use crate::loader::{Library, file_of, find_anywhere};
use farside_core::api::{flush_and_exit, say};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

type Pointer = *mut c_void;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)* @optional $($optional:ident($($other:ty),*);)*) => {
        /// The host's routines that this library calls, named without `PMPI_`. Pass `Handle(0)` to
        /// receive a handle, because MPICH writes only the low four bytes.
        #[expect(non_snake_case, reason = "they are the standard's names")]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
            $(pub $optional: Option<unsafe extern "C" fn($($other),*) -> c_int>,)*
        }

        impl Functions {
            fn of(library: Library) -> Result<Self, &'static str> {
                let find = |name| library.find(&CString::new(format!("PMPI_{name}")).unwrap_or_default()).ok_or(name);
                // SAFETY: these are the standard's signatures, and a handle of either width is
                // passed in the same way.
                #[expect(clippy::missing_transmute_annotations, reason = "the fields have them")]
                unsafe {
                    Ok(Self {
                        $($name: std::mem::transmute(find(stringify!($name))?),)*
                        $($optional: std::mem::transmute(find(stringify!($optional)).unwrap_or_default()),)*
                    })
                }
            }
        }
    };
}

functions! {
    Allgather(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle);
    Allgatherv(*const u8, c_int, Handle, *mut u8, *const c_int, *const c_int, Handle, Handle);
    Allreduce(*const i64, *mut i64, c_int, Handle, Handle, Handle);
    Barrier(Handle);
    Ibarrier(Handle, *mut Handle);
    Isend(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    Irecv(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    Test(*mut Handle, *mut c_int, *mut [usize; 8]);
    Wait(*mut Handle, *mut [usize; 8]);
    Iprobe(c_int, c_int, Handle, *mut c_int, *mut [usize; 8]);
    Comm_rank(Handle, *mut c_int);
    Comm_size(Handle, *mut c_int);
    Comm_test_inter(Handle, *mut c_int);
    Comm_split(Handle, c_int, c_int, *mut Handle);
    Comm_free(*mut Handle);
    Comm_group(Handle, *mut Handle);
    Comm_create_keyval(Callback, Callback, *mut c_int, Pointer);
    Comm_set_attr(Handle, c_int, Pointer);
    Comm_set_errhandler(Handle, Handle);
    Comm_get_errhandler(Handle, *mut Handle);
    Comm_call_errhandler(Handle, c_int);
    Errhandler_free(*mut Handle);
    Group_size(Handle, *mut c_int);
    Group_translate_ranks(Handle, c_int, *const c_int, Handle, *mut c_int);
    Group_union(Handle, Handle, *mut Handle);
    Group_free(*mut Handle);
    Info_create(*mut Handle);
    Info_set(Handle, *const c_char, *const c_char);
    Info_get(Handle, *const c_char, c_int, *mut u8, *mut c_int);
    Type_get_envelope(Handle, *mut c_int, *mut c_int, *mut c_int, *mut c_int);
    Type_get_contents(Handle, c_int, c_int, c_int, *mut c_int, *mut isize, *mut usize);
    Type_get_extent(Handle, *mut isize, *mut isize);
    Type_size(Handle, *mut c_int);
    Type_get_name(Handle, *mut u8, *mut c_int);
    Type_free(*mut Handle);
    Type_create_keyval(Callback, Callback, *mut c_int, Pointer);
    Type_set_attr(Handle, c_int, Pointer);
    Pack(*const u8, c_int, Handle, *mut u8, c_int, *mut c_int, Handle);
    Grequest_start(Callback, Callback, Callback, Pointer, *mut Handle);
    Grequest_complete(Handle);
    Status_set_elements(Pointer, Handle, c_int);
    Status_set_cancelled(Pointer, c_int);
    Win_allocate(isize, c_int, Handle, Handle, *mut usize, *mut Handle);
    Win_free(*mut Handle);
    Win_get_errhandler(Handle, *mut Handle);
    Win_set_errhandler(Handle, Handle);
    Win_call_errhandler(Handle, c_int);
    @optional
    Type_get_envelope_c(Handle, *mut isize, *mut isize, *mut isize, *mut isize, *mut c_int);
    Type_get_contents_c(Handle, isize, isize, isize, isize, *mut c_int, *mut isize, *mut isize, *mut usize);
    Abi_get_version(*mut c_int, *mut c_int);
}

/// A function that the host calls back. The type is erased because the signatures differ.
pub type Callback = *const c_void;

/// An attribute copy callback that declines to copy, like `MPI_COMM_NULL_COPY_FN`.
pub unsafe extern "C" fn copy_nothing(
    _: Handle,
    _: c_int,
    _: Pointer,
    _: Pointer,
    _: Pointer,
    copies: *mut c_int,
) -> c_int {
    // SAFETY: the host gives a flag to set.
    unsafe { *copies = 0 };
    0
}

/// The program's MPI library.
pub struct Host {
    pub abi: Abi,
    pub mpi: Constants,
    pub call: Functions,
    pub path: CString,
    library: Library,
}

/// The bits of a register that hold a handle. The mask is 0 until the host has been recognised.
static MASK: AtomicUsize = AtomicUsize::new(0);

impl Handle {
    /// Clears the bits beyond the host's handle width. MPICH's handles are `int`s, and passing an
    /// `int` leaves the upper half of the register undefined.
    #[inline(always)]
    pub fn masked(self) -> Self {
        Self(self.0 & MASK.load(Relaxed))
    }

    /// Whether this handle is zero or equals `null`, the host's null handle of the same kind.
    pub fn is_null(self, null: Self) -> bool {
        [Self(0), null].contains(&self.masked())
    }
}

impl Host {
    fn recognise() -> Result<Self, String> {
        let path = find_anywhere(c"PMPI_Comm_rank")
            .and_then(file_of)
            .ok_or("the program calls MPI, but has loaded no shared MPI library")?;
        let unknown = |lack: &str| {
            format!(
                "{path:?} {lack}. Farside's windows need MPICH, Open MPI or the MPI 5 standard ABI; run this program without them"
            )
        };
        let library = Library::named(&path).ok_or_else(|| unknown("cannot be opened"))?;
        let has = |name| library.find(name).is_some();
        let mut version = [0; 2];
        let call = Functions::of(library);
        if let Some(get_version) = call.as_ref().ok().and_then(|call| call.Abi_get_version) {
            // SAFETY: `MPI_Abi_get_version` may be called at any time, and writes two `int`s.
            unsafe { get_version(&mut version[0], &mut version[1]) };
        }
        // A library with its own ABI may also have `MPI_Abi_get_version`. It can be told apart by
        // `MPI_Comm_f2c`, which the standard ABI lacks.
        let abi = if version[0] == 1 && !has(c"PMPI_Comm_f2c") {
            Abi::Standard
        } else if has(c"ompi_mpi_comm_world") {
            Abi::OpenMpi
        } else if has(c"MPIR_Dup_fn") {
            Abi::Mpich
        } else {
            return Err(unknown("has an interface that is not known"));
        };
        let call = call.map_err(|name| unknown(&format!("has no PMPI_{name}")))?;
        // Search the global scope first: after a copy relocation, the live copy of an Open MPI
        // object is in the executable.
        let mpi =
            Constants::of(abi, |name| Library::GLOBAL.find(name).or_else(|| library.find(name)));
        MASK.store(usize::MAX >> (64 - 8 * abi.handle_bytes()), Relaxed);
        Ok(Self {
            abi,
            mpi: mpi.ok_or_else(|| unknown("lacks a predefined handle"))?,
            call,
            path,
            library,
        })
    }

    /// The address of the host's routine `name`.
    pub fn routine(&self, name: &CStr) -> Option<usize> {
        self.library.find(name)
    }

    /// Reads a handle of the host's width from the program's memory.
    ///
    /// # Safety
    /// `pointer` is valid for a read of such a handle.
    pub unsafe fn read(&self, pointer: *const Handle) -> Handle {
        let mut handle = Handle(0);
        // SAFETY: the caller's promise.
        unsafe { pointer.cast::<u8>().copy_to((&raw mut handle).cast(), self.abi.handle_bytes()) };
        handle
    }

    /// Writes a handle of the host's width to the program's memory.
    ///
    /// # Safety
    /// `out` is valid for a write of such a handle.
    pub unsafe fn write(&self, out: *mut Handle, handle: Handle) {
        // SAFETY: the caller's promise.
        unsafe { out.cast::<u8>().copy_from((&raw const handle).cast(), self.abi.handle_bytes()) };
    }
}

/// The host, which is recognised on the first call. The process exits if it has no supported MPI
/// library.
#[inline]
pub fn host() -> &'static Host {
    static HOST: OnceLock<Host> = OnceLock::new();
    HOST.get_or_init(|| Host::recognise().unwrap_or_else(|problem| exit_with(&problem)))
}

/// Prints `problem` and exits. The launcher then ends the rest of the job.
#[cold]
pub fn exit_with(problem: &dyn std::fmt::Display) -> ! {
    say(format_args!("farside: {problem}"));
    flush_and_exit(1)
}
