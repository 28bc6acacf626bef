//! PMIx, which Open MPI's `mpirun`, PRRTE and `srun --mpi=pmix` speak. Its library is loaded at run
//! time.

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
pub struct PmixProc {
    nspace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`. `data` is a union, of which we use a flag, a string and a 32-bit number. Each
/// starts at the union's first byte.
#[repr(C)]
pub struct PmixValue {
    kind: u16,
    data: [usize; 3],
}

#[repr(C)]
pub struct PmixInfo {
    key: [u8; 512],
    flags: u32,
    value: PmixValue,
}

functions! {
    Api:
    fn PMIx_Init(*mut PmixProc, *const PmixInfo, usize) -> c_int;
    fn PMIx_Finalize(*const PmixInfo, usize) -> c_int;
    fn PMIx_Abort(c_int, *const c_char, *const PmixProc, usize) -> c_int;
    fn PMIx_Put(u8, *const c_char, *const PmixValue) -> c_int;
    fn PMIx_Commit() -> c_int;
    fn PMIx_Fence(*const PmixProc, usize, *const PmixInfo, usize) -> c_int;
    fn PMIx_Get(*const PmixProc, *const c_char, *const PmixInfo, usize, *mut *mut PmixValue) -> c_int;
    fn PMIx_Error_string(c_int) -> *const c_char;
}

pub struct Pmix {
    api: Api,
    me: PmixProc,
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("keys and values are letters and digits")
}

impl Pmix {
    /// Loads and initializes PMIx. PMIx counts its inits, so an MPI library in the process may use
    /// it too.
    pub fn connect() -> Result<Self> {
        // SAFETY: the signatures are the header's, as a test checks.
        let api = unsafe { library::load(c"libpmix.so.2", Api::find) }.map_err(|cause| {
            Error::MissingLibrary {
                need: "this launcher needs PMIx",
                packages: "Debian's libpmix2, or put the launcher's own on LD_LIBRARY_PATH",
                cause,
            }
        })?;
        let mut pmix = Self { api, me: PmixProc { nspace: [0; _], rank: 0 } };
        // SAFETY: the call only fills in `me`.
        let status =
            with_signals_blocked(|| unsafe { (pmix.api.PMIx_Init)(&mut pmix.me, null(), 0) });
        pmix.check("start", status).map(|()| pmix)
    }

    fn check(&self, action: &str, status: c_int) -> Result<()> {
        // SAFETY: the function returns a C string for any status.
        let cause =
            || unsafe { CStr::from_ptr((self.api.PMIx_Error_string)(status)) }.to_string_lossy();
        if status == 0 {
            Ok(())
        } else {
            Err(Error::Launcher(format!("PMIx cannot {action}: {}", cause())))
        }
    }

    /// Gets the value of `key` as a string. A number is converted to decimal.
    fn read(&self, rank: u32, key: &str) -> Result<String> {
        let proc = PmixProc { rank, ..self.me };
        let mut value = null_mut();
        // SAFETY: on success the value and its string are ours, from `malloc`.
        unsafe {
            self.check(
                &format!("get {key}"),
                (self.api.PMIx_Get)(&proc, c_string(key).as_ptr(), null(), 0, &mut value),
            )?;
            let data = &raw const (*value).data;
            let found = match (*value).kind {
                PMIX_UINT32 => data.cast::<u32>().read().to_string(),
                PMIX_STRING => {
                    let string = data.cast::<*mut c_char>().read();
                    let copy = CStr::from_ptr(string).to_string_lossy().into_owned();
                    libc::free(string.cast());
                    copy
                }
                _ => String::new(),
            };
            libc::free(value.cast());
            Ok(found)
        }
    }

    fn wait_for_all(&self, option: Option<&PmixInfo>) -> Result<()> {
        let all = PmixProc { rank: PMIX_RANK_WILDCARD, ..self.me };
        let (options, count) = option.map_or((null(), 0), |option| (std::ptr::from_ref(option), 1));
        // SAFETY: the call only reads its arguments.
        self.check("fence", unsafe { (self.api.PMIx_Fence)(&all, 1, options, count) })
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

    fn machine_pes(&self, _: usize) -> Result<Vec<usize>> {
        let peers = self.read(PMIX_RANK_WILDCARD, "pmix.lpeers")?;
        let pes: Option<_> = peers.split(',').map(|rank| rank.parse().ok()).collect();
        Ok(pes.unwrap_or_else(|| vec![self.me.rank as usize]))
    }

    fn put(&self, key: &str, value: &str) -> Result<()> {
        let (key, string) = (c_string(&format!("farside.{key}")), c_string(value));
        let value =
            PmixValue { kind: PMIX_STRING, data: [string.as_ptr().expose_provenance(), 0, 0] };
        // SAFETY: PMIx copies the key and the value.
        self.check("put", unsafe { (self.api.PMIx_Put)(PMIX_GLOBAL, key.as_ptr(), &value) })
    }

    fn fence(&self) -> Result<()> {
        const COLLECT: &[u8] = b"pmix.collect";
        let yes = usize::from_ne_bytes([1, 0, 0, 0, 0, 0, 0, 0]);
        let mut info = PmixInfo {
            key: [0; _],
            flags: 0,
            value: PmixValue { kind: PMIX_BOOL, data: [yes, 0, 0] },
        };
        info.key[..COLLECT.len()].copy_from_slice(COLLECT);
        // SAFETY: the call has no preconditions.
        self.check("commit", unsafe { (self.api.PMIx_Commit)() })?;
        self.wait_for_all(Some(&info))
    }

    fn barrier(&self) -> Result<()> {
        self.wait_for_all(None)
    }

    fn get(&self, pe: Pe, key: &str) -> Result<String> {
        self.read(pe.0 as u32, &format!("farside.{key}"))
    }

    fn finalize(&self) {
        // SAFETY: the call matches the init in `connect`.
        unsafe { (self.api.PMIx_Finalize)(null(), 0) };
    }

    fn kills_at_once(&self) -> bool {
        true
    }

    fn abort(&self, status: i32) {
        // SAFETY: the call only reads the message. An empty list of processes means all of them.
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
            "pmix_proc_t" PmixProc: nspace, rank;
            "pmix_value_t" PmixValue: kind as "type", data;
            "pmix_info_t" PmixInfo: key, flags, value;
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
