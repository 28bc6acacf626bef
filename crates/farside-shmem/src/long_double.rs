//! `long double`, which Rust can neither compute with nor pass by value. `long_double.c` does both.

use crate::call::Call;
use crate::operator::{Max, Min, Prod, ReduceOp, Sum};
use crate::rma;
use farside_core::api::{Compiled, Fold};

/// The bytes of a `long double`. `long_double.c` asserts that there are 16.
#[repr(C)]
pub struct LongDouble([u8; 16]);

macro_rules! kernels {
    ($($operator:ident: $function:ident),*) => {$(
        impl ReduceOp<LongDouble> for $operator {
            fn kernel() -> impl Fold + Send + Sync + 'static {
                unsafe extern "C" {
                    fn $function(out: *mut u8, left: *const u8, right: *const u8, count: usize);
                }
                // SAFETY: the C function is a reduction kernel for elements of this size.
                unsafe { Compiled::new(size_of::<LongDouble>(), $function) }
            }
        }
    )*};
}

kernels!(Sum: farside_fold_sum, Prod: farside_fold_prod, Min: farside_fold_min, Max: farside_fold_max);

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {}"
    };
}

/// Exports a C function under `$name`. A shared library that rustc links exports only Rust
/// functions, so this defines a Rust function that jumps to the C one.
macro_rules! export_from_c {
    ($name:ident, $function:ident) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name() {
            unsafe extern "C" {
                fn $function();
            }
            std::arch::naked_asm!(jump!(), sym $function)
        }
    };
}

pub(crate) use {export_from_c, jump};

/// Gives C a name for a Rust function without exporting it.
macro_rules! expose_to_c {
    ($name:literal, $function:ident) => {
        std::arch::global_asm!(
            ".pushsection .text",
            ".p2align 2",
            concat!(".globl ", $name),
            concat!(".hidden ", $name),
            concat!($name, ":"),
            jump!(),
            ".popsection",
            sym $function,
        );
    };
}

expose_to_c!("farside_put_one", put_one);
expose_to_c!("farside_get_one", get_one);

unsafe extern "C" fn put_one(
    call: Call,
    dest: *mut LongDouble,
    source: *const LongDouble,
    pe: i32,
) {
    // SAFETY: `source` is the caller's own variable.
    unsafe { rma::put(call, dest, source, 1, pe) }
}

unsafe extern "C" fn get_one(
    call: Call,
    dest: *mut LongDouble,
    source: *const LongDouble,
    pe: i32,
) {
    // SAFETY: `dest` is the caller's own variable.
    unsafe { rma::get(call, dest, source, 1, pe) }
}
