//! Loading libraries at run time, so that one build runs whether or not they are installed.

use libloading::os::unix::Library;
use std::ffi::{CStr, c_char, c_int, c_void};

/// Declares a struct of a library's functions, and `find` to fill it in. `[@ c"VERSION"]` asks for one version of a symbol.
macro_rules! functions {
    ($api:ident: $(fn $name:ident($($parameter:ty),*) -> $result:ty $([@ $version:literal])?;)*) => {
        pub struct $api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $api {
            /// Each function's name, and its number of parameters.
            #[cfg(test)]
            const CALLS: &[(&str, usize)] =
                &[$((stringify!($name), <[&str]>::len(&[$(stringify!($parameter)),*]))),*];

            unsafe fn find(library: &libloading::os::unix::Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the caller vouches for the signatures.
                unsafe {
                    Ok(Self { $($name: {
                        let default = *library.get(stringify!($name).as_bytes())?;
                        $(let default = $crate::os::library::versioned(stringify!($name), $version).unwrap_or(default);)?
                        default
                    }),* })
                }
            }
        }
    };
}

/// Defines a library's constants, and lists them under their names in its header.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        #[cfg(test)]
        const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

pub(crate) use {constants, functions};

/// One version of a function of a loaded library, unless the library was built without symbol versions.
///
/// # Safety
/// `F` is the type of a pointer to that function.
pub unsafe fn versioned<F: Copy>(name: &str, version: &CStr) -> Option<F> {
    let name = std::ffi::CString::new(name).ok()?;
    // SAFETY: both are C strings, and the rest is the caller's promise.
    unsafe {
        let address = libc::dlvsym(libc::RTLD_DEFAULT, name.as_ptr(), version.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;

/// Looks up `dlopen` at run time. Calling it by name would make the linker warn in every static
/// link, although a static program cannot load these libraries anyway.
fn dlopen() -> Option<Dlopen> {
    // SAFETY: the symbol is a function of that type, or is missing, which gives `None`.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"dlopen".as_ptr())) }
}

/// The address of `symbol` in `library` or in one of its dependencies, if `library` is already
/// loaded.
pub fn dependency_symbol(library: &CStr, symbol: &CStr) -> Option<usize> {
    // SAFETY: with this flag nothing is loaded, and both names are C strings.
    unsafe {
        let handle = dlopen()?(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        (!handle.is_null())
            .then(|| libc::dlsym(handle, symbol.as_ptr()).addr())
            .filter(|&at| at != 0)
    }
}

/// Loads a library that is never unloaded, and leaves the program's signal handlers as they were.
///
/// # Safety
/// `find` gives the library's functions their true signatures.
pub unsafe fn load<T>(
    name: &CStr,
    find: unsafe fn(&Library) -> Result<T, libloading::Error>,
) -> Result<T, String> {
    // UCX, and the PSM library that some builds of libfabric link, install handlers for these as they are loaded.
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    let signals = [SIGILL, SIGSEGV, SIGBUS, SIGFPE, SIGHUP, SIGINT, SIGTERM, SIGABRT];
    // SAFETY: zeros are a valid `sigaction`, and each action is restored as it was. The rest is the
    // caller's promise. `RTLD_GLOBAL` is needed by the library's own plug-ins.
    unsafe {
        let before = signals.map(|signal| {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            (signal, action)
        });
        let open = dlopen().ok_or("the program is linked statically; link it without -static")?;
        let handle = open(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        for (signal, action) in &before {
            libc::sigaction(*signal, action, std::ptr::null_mut());
        }
        if handle.is_null() {
            return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into());
        }
        find(&std::mem::ManuallyDrop::new(Library::from_raw(handle)))
            .map_err(|error| error.to_string())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    /// For each field of each struct, a C condition on its offset and its size.
    macro_rules! offsets {
        ($($c:literal $rust:ident: $($field:ident $(as $name:literal)?),*;)*) => {{
            fn size<T, F>(_: fn(&T) -> &F) -> usize {
                size_of::<F>()
            }
            vec![$($(format!(
                "offsetof({c}, {field}) == {} && sizeof((({c} *)0)->{field}) == {}",
                std::mem::offset_of!($rust, $field),
                size(|value: &$rust| &value.$field),
                c = $c,
                field = [$($name,)? stringify!($field)][0],
            )),*),*]
        }};
    }

    pub(crate) use offsets;

    /// Checks `facts`, and the functions' numbers of parameters, against the real header.
    pub fn compiles(header: &str, flags: &[&str], facts: &[String], calls: &[(&str, usize)]) {
        let mut text = format!("#include <stddef.h>\n#include <{header}>\n");
        text.extend(facts.iter().map(|fact| format!("_Static_assert({fact}, \"\");\n")));
        for (name, count) in calls {
            text += &format!(
                "void call_{name}(void) {{ {name}({}); }}\n",
                vec!["0"; *count].join(", ")
            );
        }
        let mut compiler = Command::new("cc");
        compiler
            .args(["-fsyntax-only", "-Werror=implicit-function-declaration", "-xc", "-"])
            .args(flags);
        let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
