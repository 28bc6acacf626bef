//! Finds a Python program's call site and uncaught exceptions, when the process is a Python
//! interpreter.

use farside_core::api::lock;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::{LazyLock, Mutex, OnceLock};

type Object = *mut c_void;

/// A `PyMethodDef`.
#[repr(C)]
struct Method {
    name: *const c_char,
    function: unsafe extern "C" fn(Object, Object) -> Object,
    flags: c_int,
    documentation: *const c_char,
}

const METH_NOARGS: c_int = 4;

/// Declares the functions of Python's stable ABI that are needed, and looks them up in this
/// process.
macro_rules! interface {
    ($($field:ident = $name:literal: fn($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        struct Python {
            $($field: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        static PYTHON: LazyLock<Option<Python>> = LazyLock::new(|| {
            // SAFETY: each name is a function of that type, or is missing, which gives `None`.
            unsafe {
                Some(Python {$(
                    $field: std::mem::transmute::<Object, Option<unsafe extern "C" fn($($parameter),*) $(-> $result)?>>(
                        libc::dlsym(libc::RTLD_DEFAULT, $name.as_ptr()),
                    )?,
                )*})
            }
        });
    };
}

interface! {
    is_running = c"Py_IsInitialized": fn() -> c_int;
    thread = c"PyGILState_GetThisThreadState": fn() -> Object;
    lock = c"PyGILState_Ensure": fn() -> c_int;
    unlock = c"PyGILState_Release": fn(c_int);
    frame = c"PyEval_GetFrame": fn() -> Object;
    line = c"PyFrame_GetLineNumber": fn(Object) -> c_int;
    attribute = c"PyObject_GetAttrString": fn(Object, *const c_char) -> Object;
    text = c"PyUnicode_AsUTF8AndSize": fn(Object, *mut isize) -> *const c_char;
    clear_error = c"PyErr_Clear": fn();
    release = c"Py_DecRef": fn(Object);
    import = c"PyImport_ImportModule": fn(*const c_char) -> Object;
    function = c"PyCFunction_NewEx": fn(*const Method, Object, Object) -> Object;
    tuple = c"PyTuple_New": fn(isize) -> Object;
    set_item = c"PyTuple_SetItem": fn(Object, isize, Object) -> c_int;
    call = c"PyObject_CallObject": fn(Object, Object) -> Object;
    of_sys = c"PySys_GetObject": fn(*const c_char) -> Object;
    is_true = c"PyObject_IsTrue": fn(Object) -> c_int;
}

impl Python {
    /// Runs `work` while holding the GIL, if this is a thread of a running interpreter.
    fn enter<T>(work: impl FnOnce(&Self) -> Option<T>) -> Option<T> {
        let python = PYTHON.as_ref()?;
        // SAFETY: the interpreter is running and knows this thread.
        unsafe {
            if (python.is_running)() == 0 || (python.thread)().is_null() {
                return None;
            }
            let state = (python.lock)();
            let outcome = work(python);
            if outcome.is_none() {
                (python.clear_error)();
            }
            (python.unlock)(state);
            outcome
        }
    }

    /// A borrowed reference to an attribute, which `object` itself must keep alive.
    ///
    /// # Safety
    /// This thread holds the GIL, and `object` is alive or null.
    unsafe fn field(&self, object: Object, name: &CStr) -> Option<Object> {
        // SAFETY: the caller's promise.
        unsafe {
            let value = (self.attribute)(object.as_mut()?, name.as_ptr());
            if value.is_null() {
                return None;
            }
            (self.release)(value);
            Some(value)
        }
    }

    /// The innermost line outside the `shmem4py` package.
    ///
    /// # Safety
    /// This thread holds the GIL.
    unsafe fn caller(&self) -> Option<(String, u32)> {
        // SAFETY: the caller's promise. Each attribute stays alive through the frame that is
        // running.
        unsafe {
            let mut frame = (self.frame)();
            loop {
                let file = self.field(self.field(frame, c"f_code")?, c"co_filename")?;
                let file =
                    CStr::from_ptr((self.text)(file, null_mut()).as_ref()?).to_string_lossy();
                if !Path::new(&*file).parent().is_some_and(|package| package.ends_with("shmem4py"))
                {
                    return Some((file.into_owned(), (self.line)(frame) as u32));
                }
                frame = self.field(frame, c"f_back")?;
            }
        }
    }

    /// Whether an uncaught exception has ended the program. Python then sets `sys.last_traceback`
    /// to a traceback that starts in the outermost frame. Two other cases set it too and must be
    /// ruled out: an interactive session, which has `sys.ps1`, and a test runner, whose traceback
    /// starts in an inner frame.
    ///
    /// # Safety
    /// This thread holds the GIL.
    unsafe fn has_failed(&self) -> Option<bool> {
        // SAFETY: the caller's promise. `sys` keeps the traceback alive, and the traceback keeps
        // its frames alive.
        unsafe {
            let frame = self.field((self.of_sys)(c"last_traceback".as_ptr()), c"tb_frame")?;
            let is_outermost = (self.is_true)(self.field(frame, c"f_back")?) == 0;
            Some(is_outermost && (self.of_sys)(c"ps1".as_ptr()).is_null())
        }
    }
}

pub fn place() -> Option<&'static str> {
    static KNOWN: Mutex<BTreeMap<(String, u32), &str>> = Mutex::new(BTreeMap::new());
    // SAFETY: `enter` holds the GIL.
    let caller = Python::enter(|python| unsafe { python.caller() })?;
    Some(
        lock(&KNOWN)
            .entry(caller)
            .or_insert_with_key(|(file, line)| super::line(file.as_ref(), *line).leak()),
    )
}

/// Whether this is Python, and it is running its `atexit` handlers because of an uncaught
/// exception.
pub fn has_uncaught_exception() -> bool {
    // SAFETY: `enter` holds the GIL.
    Python::enter(|python| unsafe { python.has_failed() }) == Some(true)
}

/// Registers a Python `atexit` handler that calls `notify` if an uncaught exception is ending the
/// program. The handler runs before shmem4py finalizes, and before the process has an exit status.
/// This function does nothing outside Python, or when called again.
pub fn on_uncaught_exception(notify: fn()) {
    static NOTIFY: OnceLock<fn()> = OnceLock::new();
    unsafe extern "C" fn at_exit(_: Object, _: Object) -> Object {
        if has_uncaught_exception()
            && let Some(notify) = NOTIFY.get()
        {
            notify();
        }
        // SAFETY: Python holds the GIL when it calls a function. Any object will do as the result.
        PYTHON.as_ref().map_or(null_mut(), |python| unsafe { (python.tuple)(0) })
    }
    if NOTIFY.set(notify).is_err() {
        return;
    }
    // SAFETY: `enter` holds the GIL, and each call gets live objects. The few objects made here are
    // leaked on purpose.
    Python::enter(|python| unsafe {
        let register = python.field((python.import)(c"atexit".as_ptr()), c"register")?;
        let name = c"farside_at_exit".as_ptr();
        let method =
            Box::new(Method { name, function: at_exit, flags: METH_NOARGS, documentation: null() });
        let function = (python.function)(Box::leak(method), null_mut(), null_mut()).as_mut()?;
        let arguments = (python.tuple)(1).as_mut()?;
        (python.set_item)(arguments, 0, function);
        (python.call)(register, arguments).as_ref().map(drop)
    });
}
