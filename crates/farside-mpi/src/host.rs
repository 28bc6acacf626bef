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
        /// The host's routines that are needed here, by their names without `PMPI_`. A handle that they
        /// write goes into the low bytes of one that is 0.
        #[expect(non_snake_case, reason = "they are the standard's names")]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
            $(pub $optional: Option<unsafe extern "C" fn($($other),*) -> c_int>,)*
        }

        impl Functions {
            fn of(library: Library) -> Result<Self, &'static str> {
                let find = |name| library.find(&CString::new(format!("PMPI_{name}")).unwrap_or_default()).ok_or(name);
                // SAFETY: these are the standard's signatures, and a handle of any width is passed alike.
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

/// A function that the host calls. Each kind has its own parameters.
pub type Callback = *const c_void;

/// The callback that keeps an attribute from being copied.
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

/// The bits of a register that hold a handle. None do until the host is known.
static MASK: AtomicUsize = AtomicUsize::new(0);

impl Handle {
    /// An `int` leaves the rest of its register undefined.
    #[inline(always)]
    pub fn clean(self) -> Self {
        Self(self.0 & MASK.load(Relaxed))
    }

    /// Whether it is the host's `null` of its kind, or was never set.
    pub fn is_null(self, null: Self) -> bool {
        [Self(0), null].contains(&self.clean())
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
        let (has, mut version) = (|name| library.find(name).is_some(), [0; 2]);
        let call = Functions::of(library);
        if let Some(get_version) = call.as_ref().ok().and_then(|call| call.Abi_get_version) {
            // SAFETY: it may be called at any time, and writes two numbers.
            unsafe { get_version(&mut version[0], &mut version[1]) };
        }
        // A library may have the standard's query beside its own interface, which converts for Fortran.
        let abi = match () {
            () if version[0] == 1 && !has(c"PMPI_Comm_f2c") => Abi::Standard,
            () if has(c"ompi_mpi_comm_world") => Abi::OpenMpi,
            () if has(c"MPIR_Dup_fn") => Abi::Mpich,
            () => return Err(unknown("has an interface that is not known")),
        };
        let call = call.map_err(|name| unknown(&format!("has no PMPI_{name}")))?;
        // The executable may hold the copy of an object that counts.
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

    /// The address of one of its routines.
    pub fn routine(&self, name: &CStr) -> Option<usize> {
        self.library.find(name)
    }

    /// Reads a handle of the program.
    ///
    /// # Safety
    /// One is there.
    pub unsafe fn read(&self, place: *const Handle) -> Handle {
        let mut handle = Handle(0);
        // SAFETY: the caller's promise.
        unsafe { place.cast::<u8>().copy_to((&raw mut handle).cast(), self.abi.handle_bytes()) };
        handle
    }

    /// Writes one.
    ///
    /// # Safety
    /// There is room for one.
    pub unsafe fn write(&self, place: *mut Handle, handle: Handle) {
        // SAFETY: the caller's promise.
        unsafe {
            place.cast::<u8>().copy_from((&raw const handle).cast(), self.abi.handle_bytes())
        };
    }
}

/// The host. The process ends if it has none that is known.
#[inline]
pub fn host() -> &'static Host {
    static HOST: OnceLock<Host> = OnceLock::new();
    HOST.get_or_init(|| Host::recognise().unwrap_or_else(|problem| stop(&problem)))
}

/// Ends this process, and the launcher then ends the job.
#[cold]
pub fn stop(problem: &dyn std::fmt::Display) -> ! {
    say(format_args!("farside: {problem}"));
    flush_and_exit(1)
}
