//! PMIx, which Open MPI's `mpirun`, PRRTE and `srun --mpi=pmix` speak. Its library is loaded at run time.

use super::exchange::Exchange;
use crate::error::{Error, Result};
use crate::os::library;
use crate::os::library::functions;
use crate::os::threads::with_signals_blocked;
use crate::pe::Pe;
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};

const PMIX_RANK_WILDCARD: u32 = u32::MAX - 1;
const PMIX_GLOBAL: u8 = 3;
const PMIX_BOOL: u16 = 1;
const PMIX_STRING: u16 = 3;
const PMIX_UINT32: u16 = 14;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Proc {
    nspace: [u8; 256],
    rank: u32,
}

/// A union, of which we use a flag, a string and a 32-bit number. Each starts at its first byte.
#[repr(C)]
pub struct Value {
    kind: u16,
    data: [usize; 3],
}

#[repr(C)]
pub struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

functions! {
    Api:
    fn PMIx_Init(*mut Proc, *const Info, usize) -> c_int;
    fn PMIx_Finalize(*const Info, usize) -> c_int;
    fn PMIx_Abort(c_int, *const c_char, *const Proc, usize) -> c_int;
    fn PMIx_Put(u8, *const c_char, *const Value) -> c_int;
    fn PMIx_Commit() -> c_int;
    fn PMIx_Fence(*const Proc, usize, *const Info, usize) -> c_int;
    fn PMIx_Get(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int;
    fn PMIx_Error_string(c_int) -> *const c_char;
}

pub struct Pmix {
    api: Api,
    me: Proc,
}

fn text(text: &str) -> CString {
    CString::new(text).expect("keys and values are letters and digits")
}

impl Pmix {
    /// The library counts its inits, so MPI may use it too.
    pub fn connect() -> Result<Self> {
        // SAFETY: the signatures are the header's, as a test checks.
        let api = unsafe { library::load(c"libpmix.so.2", Api::find) }.map_err(|cause| {
            Error::MissingLibrary {
                need: "this launcher needs PMIx",
                packages: "Debian's libpmix2, or put the launcher's own on LD_LIBRARY_PATH",
                cause,
            }
        })?;
        let mut pmix = Self { api, me: Proc { nspace: [0; _], rank: 0 } };
        // SAFETY: it fills in `me`.
        let status =
            with_signals_blocked(|| unsafe { (pmix.api.PMIx_Init)(&mut pmix.me, null(), 0) });
        pmix.check("start", status).map(|()| pmix)
    }

    fn check(&self, action: &str, status: c_int) -> Result<()> {
        // SAFETY: it returns a C string, for any status.
        let cause =
            || unsafe { CStr::from_ptr((self.api.PMIx_Error_string)(status)) }.to_string_lossy();
        if status == 0 {
            Ok(())
        } else {
            Err(Error::Launcher(format!("PMIx cannot {action}: {}", cause())))
        }
    }

    /// A string, or a number as one.
    fn read(&self, rank: u32, key: &str) -> Result<String> {
        let (proc, mut value) = (Proc { rank, ..self.me }, null_mut());
        // SAFETY: on success the value and its string are ours, from `malloc`.
        unsafe {
            self.check(
                &format!("get {key}"),
                (self.api.PMIx_Get)(&proc, text(key).as_ptr(), null(), 0, &mut value),
            )?;
            let data = &raw const (*value).data;
            let found = match (*value).kind {
                PMIX_UINT32 => data.cast::<u32>().read().to_string(),
                PMIX_STRING => {
                    let string = data.cast::<*mut c_char>().read();
                    (CStr::from_ptr(string).to_string_lossy().into(), libc::free(string.cast())).0
                }
                _ => String::new(),
            };
            libc::free(value.cast());
            Ok(found)
        }
    }

    fn number(&self, rank: u32, key: &str) -> Result<u32> {
        self.read(rank, key)?
            .parse()
            .map_err(|_| Error::Launcher(format!("PMIx's {key} is not a number")))
    }
}

impl Exchange for Pmix {
    fn place(&self) -> Result<(Pe, usize)> {
        Ok((Pe(self.me.rank as usize), self.number(PMIX_RANK_WILDCARD, "pmix.job.size")? as usize))
    }

    fn machines(&self, size: usize) -> Result<Vec<u32>> {
        // Slurm tells a process only of its own machine, so each publishes the first rank there.
        let peers = self.read(PMIX_RANK_WILDCARD, "pmix.lpeers")?;
        let first =
            peers.split(',').filter_map(|rank| rank.parse().ok()).min().unwrap_or(self.me.rank);
        self.put("machine", &first.to_string()).and_then(|()| self.fence())?;
        (0..size as u32).map(|rank| self.number(rank, "farside.machine")).collect()
    }

    fn put(&self, key: &str, value: &str) -> Result<()> {
        let (key, string) = (text(&format!("farside.{key}")), text(value));
        let value = Value { kind: PMIX_STRING, data: [string.as_ptr().expose_provenance(), 0, 0] };
        // SAFETY: it copies both.
        self.check("put", unsafe { (self.api.PMIx_Put)(PMIX_GLOBAL, key.as_ptr(), &value) })
    }

    fn fence(&self) -> Result<()> {
        const COLLECT: &[u8] = b"pmix.collect";
        let yes = usize::from_ne_bytes([1, 0, 0, 0, 0, 0, 0, 0]);
        let mut info =
            Info { key: [0; _], flags: 0, value: Value { kind: PMIX_BOOL, data: [yes, 0, 0] } };
        info.key[..COLLECT.len()].copy_from_slice(COLLECT);
        // SAFETY: they only read their arguments.
        unsafe {
            self.check("commit", (self.api.PMIx_Commit)())?;
            self.check(
                "fence",
                (self.api.PMIx_Fence)(&Proc { rank: PMIX_RANK_WILDCARD, ..self.me }, 1, &info, 1),
            )
        }
    }

    fn get(&self, pe: Pe, key: &str) -> Result<String> {
        self.read(pe.0 as u32, &format!("farside.{key}"))
    }

    fn finalize(&self) {
        // SAFETY: it matches our init.
        unsafe { (self.api.PMIx_Finalize)(null(), 0) };
    }

    fn kills_at_once(&self) -> bool {
        true
    }

    fn abort(&self, status: i32) {
        // SAFETY: it only reads the message. No list means every process.
        unsafe { (self.api.PMIx_Abort)(status, c"a PE ended the job".as_ptr(), null(), 0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::library::tests::{compiles, offsets};

    #[test]
    fn the_declarations_match_the_header() {
        let mut facts = offsets! {
            "pmix_proc_t" Proc: nspace, rank;
            "pmix_value_t" Value: kind as "type", data;
            "pmix_info_t" Info: key, flags, value;
        };
        facts.push(format!(
            "(PMIX_RANK_WILDCARD) == {PMIX_RANK_WILDCARD}u && PMIX_GLOBAL == {PMIX_GLOBAL}"
        ));
        facts.push(format!("PMIX_BOOL == {PMIX_BOOL} && PMIX_STRING == {PMIX_STRING} && PMIX_UINT32 == {PMIX_UINT32}"));
        let flags =
            std::process::Command::new("pkg-config").args(["--cflags", "pmix"]).output().unwrap();
        let flags = String::from_utf8(flags.stdout).unwrap();
        compiles("pmix.h", &flags.split_whitespace().collect::<Vec<_>>(), &facts, Api::CALLS);
    }
}
