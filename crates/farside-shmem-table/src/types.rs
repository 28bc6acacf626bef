//! The element types, and the standard's tables of which routines take which.

#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    /// The type's name in the names of routines, such as `longdouble`.
    pub name: &'static str,
    pub c: &'static str,
    pub rust: &'static str,
    /// The C type that `c` stands for on 64-bit Linux. A generic call sees only this.
    pub fundamental: &'static str,
}

const fn plain(name: &'static str, c: &'static str, rust: &'static str) -> Type {
    Type { name, c, rust, fundamental: c }
}

const fn alias(
    name: &'static str,
    c: &'static str,
    rust: &'static str,
    fundamental: &'static str,
) -> Type {
    Type { name, c, rust, fundamental }
}

const ALL: &[Type] = &[
    plain("float", "float", "f32"),
    plain("double", "double", "f64"),
    plain("longdouble", "long double", "LongDouble"),
    plain("char", "char", "c_char"),
    plain("schar", "signed char", "i8"),
    plain("short", "short", "i16"),
    plain("int", "int", "i32"),
    plain("long", "long", "i64"),
    plain("longlong", "long long", "i64"),
    plain("uchar", "unsigned char", "u8"),
    plain("ushort", "unsigned short", "u16"),
    plain("uint", "unsigned int", "u32"),
    plain("ulong", "unsigned long", "u64"),
    plain("ulonglong", "unsigned long long", "u64"),
    alias("int8", "int8_t", "i8", "signed char"),
    alias("int16", "int16_t", "i16", "short"),
    alias("int32", "int32_t", "i32", "int"),
    alias("int64", "int64_t", "i64", "long"),
    alias("uint8", "uint8_t", "u8", "unsigned char"),
    alias("uint16", "uint16_t", "u16", "unsigned short"),
    alias("uint32", "uint32_t", "u32", "unsigned int"),
    alias("uint64", "uint64_t", "u64", "unsigned long"),
    alias("size", "size_t", "u64", "unsigned long"),
    alias("ptrdiff", "ptrdiff_t", "i64", "long"),
    plain("complexd", "farside_complexd_t", "Complex<f64>"),
    plain("complexf", "farside_complexf_t", "Complex<f32>"),
    plain("half", "shmemx_half_t", "Half"),
    plain("bfloat16", "shmemx_bfloat16_t", "Bfloat16"),
    plain("mem", "void", "u8"),
    plain("8", "void", "u8"),
    plain("16", "void", "u16"),
    plain("32", "void", "u32"),
    plain("64", "void", "u64"),
    plain("128", "void", "u128"),
];

/// Looks up the types in a space-separated list of names.
pub fn named(names: &str) -> Vec<Type> {
    let find = |name| *ALL.iter().find(|ty| ty.name == name).expect("the table names a known type");
    names.split_whitespace().map(find).collect()
}

pub const RMA: &str = "float double longdouble char schar short int long longlong uchar ushort uint \
    ulong ulonglong int8 int16 int32 int64 uint8 uint16 uint32 uint64 size ptrdiff";
pub const SIZES: &str = "8 16 32 64 128";
pub const AMO: &str =
    "int long longlong uint ulong ulonglong int32 int64 uint32 uint64 size ptrdiff";
pub const BITWISE_AMO: &str = "uint ulong ulonglong int32 int64 uint32 uint64";
pub const BITWISE_REDUCE: &str = "uchar ushort uint ulong ulonglong int8 int16 int32 int64 uint8 \
    uint16 uint32 uint64 size";
/// The integers that OpenSHMEM 1.0 had.
pub const OLD_INTEGERS: &str = "short int long longlong";
pub const COMPLEX: &str = "complexd complexf";
pub const SHORT_FLOATS: &str = "half bfloat16";
