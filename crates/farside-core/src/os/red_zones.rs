//! Telling AddressSanitizer and Valgrind's Memcheck which bytes of the symmetric heap the program must not touch.

use super::weak::weak;
use std::ops::Range;

weak! {
    static POISON: extern "C" fn(usize, usize) = "__asan_poison_memory_region";
    static UNPOISON: extern "C" fn(usize, usize) = "__asan_unpoison_memory_region";
}

/// Valgrind's numbers for its client requests.
const RUNNING_ON_VALGRIND: usize = 0x1001;
const MAKE_NO_ACCESS: usize = 0x4d43_0000;
const MAKE_DEFINED: usize = 0x4d43_0002;

/// Makes a client request of Valgrind, which recognises these rotations. On a real processor they cancel out, and this returns 0.
fn valgrind(request: usize, addresses: Range<usize>) -> usize {
    let (arguments, mut result) = ([request, addresses.start, addresses.len(), 0, 0, 0], 0);
    // SAFETY: the instructions change only the flags and `result`, and Valgrind only reads the arguments.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") arguments.as_ptr(), inout("rdx") result, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61", "orr x10, x10, x10",
            in("x4") arguments.as_ptr(), inout("x3") result, options(nostack),
        );
    }
    result
}

/// Whether the process runs under one of the two.
pub fn are_watched() -> bool {
    POISON.is_some() || valgrind(RUNNING_ON_VALGRIND, 0..0) > 0
}

/// Has the tool report any access to these addresses, or stop doing so.
pub fn set_forbidden(addresses: Range<usize>, is_forbidden: bool) {
    if let Some(tell) = if is_forbidden { POISON } else { UNPOISON } {
        tell(addresses.start, addresses.len());
    }
    valgrind(if is_forbidden { MAKE_NO_ACCESS } else { MAKE_DEFINED }, addresses);
}
