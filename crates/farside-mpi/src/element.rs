//! What MPI's predefined datatypes and operators mean to the engine.

use crate::abi::Handle;
use crate::failure::{Result, failure};
use crate::host::host;
use farside_core::api::Compiled;
use farside_core::api::window::{self, AccumulateKernel, AccumulateOp, Class, Element, Function};

/// The class of a predefined datatype. It is found by name, because names are the same on every
/// host and handles are not.
pub fn class_of(name: &str) -> Class {
    let name = name.trim_start_matches("MPIX_").trim_start_matches("MPI_");
    let starts_with = |words: &[&str]| words.iter().any(|word| name.starts_with(word));
    match name {
        "FLOAT_INT" | "DOUBLE_INT" => Class::IndexedFloat,
        "LONG_DOUBLE_INT" => Class::IndexedExtended,
        "SHORT_INT" | "LONG_INT" | "2INT" | "2INTEGER" => Class::IndexedInteger,
        "2REAL" | "2DOUBLE_PRECISION" => Class::FloatPair,
        "LONG_DOUBLE" => Class::Extended,
        "SHORT_FLOAT" => Class::Float,
        "CHAR" if std::ffi::c_char::MIN == 0 => Class::Unsigned,
        _ if name.starts_with('2') => Class::Opaque,
        _ if name.ends_with("LONG_DOUBLE_COMPLEX") => Class::ExtendedComplex,
        _ if name.contains("COMPLEX") => Class::Complex,
        _ if starts_with(&["FLOAT", "DOUBLE", "REAL"]) => Class::Float,
        _ if starts_with(&["UNSIGNED", "UINT", "BYTE", "LOGICAL", "C_BOOL", "CXX_BOOL"]) => {
            Class::Unsigned
        }
        _ if starts_with(&[
            "INT", "SHORT", "LONG", "SIGNED", "CHAR", "WCHAR", "AINT", "OFFSET", "COUNT",
        ]) =>
        {
            Class::Signed
        }
        _ => Class::Opaque,
    }
}

/// The engine's function for a predefined `MPI_Op`.
#[inline(always)]
pub fn function_of(op: Handle) -> Result<Function> {
    use Function::*;
    let mpi = &host().mpi;
    let op = op.masked();
    if op == mpi.SUM {
        return Ok(Sum);
    }
    let others = [
        (mpi.REPLACE, Replace),
        (mpi.NO_OP, Keep),
        (mpi.PROD, Product),
        (mpi.MIN, Min),
        (mpi.MAX, Max),
        (mpi.LAND, LogicalAnd),
        (mpi.LOR, LogicalOr),
        (mpi.LXOR, LogicalXor),
        (mpi.BAND, And),
        (mpi.BOR, Or),
        (mpi.BXOR, Xor),
        (mpi.MINLOC, MinLoc),
        (mpi.MAXLOC, MaxLoc),
    ];
    let found = others.into_iter().find(|&(handle, _)| handle == op);
    found
        .map(|(_, function)| function)
        .ok_or_else(|| failure!(ERR_OP, "an accumulate takes only a predefined operator"))
}

/// Like [`function_of`], for an accumulate that fetches nothing and so may not use `MPI_NO_OP`.
#[inline(always)]
pub fn updating_function_of(op: Handle) -> Result<Function> {
    match function_of(op)? {
        Function::Keep => Err(failure!(ERR_OP, "MPI_NO_OP is only for the accumulates that fetch")),
        function => Ok(function),
    }
}

/// Finds an accumulate's kernel among the engine's own, or else in `kernels.c`.
pub fn kernel(operator: AccumulateOp) -> Option<AccumulateKernel> {
    macro_rules! compiled {
        ($($class:ident $size:literal $function:ident: $name:ident;)*) => {
            match (operator.element, operator.function) {
                $((Element { class: Class::$class, size: $size }, Function::$function) => {
                    unsafe extern "C" {
                        fn $name(out: *mut u8, left: *const u8, right: *const u8, count: usize);
                    }
                    // SAFETY: the C function is a kernel for elements of `$size` bytes.
                    static KERNEL: Compiled = unsafe { Compiled::new($size, $name) };
                    Some(&KERNEL as AccumulateKernel)
                })*
                _ => None,
            }
        };
    }
    window::kernel(operator).or_else(|| {
        compiled! {
            Extended 16 Sum: farside_extended_sum;
            Extended 16 Product: farside_extended_product;
            Extended 16 Min: farside_extended_min;
            Extended 16 Max: farside_extended_max;
            ExtendedComplex 32 Sum: farside_extended_complex_sum;
            ExtendedComplex 32 Product: farside_extended_complex_product;
            Float 16 Sum: farside_quad_sum;
            Float 16 Product: farside_quad_product;
            Float 16 Min: farside_quad_min;
            Float 16 Max: farside_quad_max;
            Complex 32 Sum: farside_quad_complex_sum;
            Complex 32 Product: farside_quad_complex_product;
            IndexedExtended 20 MinLoc: farside_indexed_min;
            IndexedExtended 20 MaxLoc: farside_indexed_max;
        }
    })
}

#[test]
fn a_name_that_starts_like_an_integer_may_be_a_float() {
    let classes = ["MPIX_SHORT_FLOAT", "MPI_LONG_DOUBLE", "MPI_SHORT"].map(class_of);
    assert!(matches!(classes, [Class::Float, Class::Extended, Class::Signed]));
}
