//! Weak references to symbols that a program may or may not link, such as a sanitizer's.

/// Declares statics that each hold the address of a symbol, or `None` if the process has no such
/// symbol. Unlike `dlsym`, a weak reference also finds a symbol in a statically linked library.
/// Stable Rust has no attribute for weak references, so this uses assembly.
macro_rules! weak {
    ($(static $name:ident: $type:ty = $symbol:literal;)*) => {$(
        std::arch::global_asm!(
            concat!(".weak ", $symbol),
            ".pushsection .data.rel.ro, \"aw\"",
            ".balign 8",
            concat!(".globl farside_weak_", $symbol),
            concat!(".hidden farside_weak_", $symbol),
            concat!("farside_weak_", $symbol, ": .quad ", $symbol),
            ".popsection",
        );
        // SAFETY: the word above is null or the symbol's address, and only the loader writes it.
        unsafe extern "C" {
            #[link_name = concat!("farside_weak_", $symbol)]
            safe static $name: Option<$type>;
        }
    )*};
}

pub(super) use weak;
