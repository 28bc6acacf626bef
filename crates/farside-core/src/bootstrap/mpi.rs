//! Detecting an MPI library in this process. Such a library talks to the same launcher as Farside.

use super::detect::{Protocol, variable};
use crate::os::library;
use crate::os::library::functions;
use std::ffi::{CString, c_char, c_int};

functions! {
    Api:
    fn PMPI_Initialized(*mut c_int) -> c_int;
    fn PMPI_Get_library_version(*mut c_char, *mut c_int) -> c_int;
}

/// Room for the longest `MPI_MAX_LIBRARY_VERSION_STRING`, which is MPICH's 8192.
const VERSION_CAPACITY: usize = 1 << 16;

pub struct Mpi {
    /// Whether `MPI_Init` has been called.
    pub is_initialized: bool,
    version: Vec<u8>,
}

/// The paths of the loaded libraries whose names start with `prefix`.
fn loaded(prefix: &str) -> Vec<CString> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let mut paths: Vec<_> = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]))
        .filter(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with(prefix)))
        .collect();
    paths.dedup();
    paths.into_iter().filter_map(|path| CString::new(path).ok()).collect()
}

impl Mpi {
    /// The MPI library, if one is loaded. It is found by its file name, because Python loads it
    /// with `RTLD_LOCAL`, which hides its symbols.
    pub fn find() -> Option<Self> {
        // SAFETY: the signatures are the MPI standard's, as a test checks.
        let load = |path: CString| unsafe { library::load(&path, Api::find) }.ok();
        let api = loaded("libmpi").into_iter().find_map(load)?;
        let (mut flag, mut version, mut len) = (0, vec![0u8; VERSION_CAPACITY], 0);
        // SAFETY: the standard allows both calls at any time, and there is room for what they
        // write.
        unsafe {
            (api.PMPI_Initialized)(&mut flag);
            (api.PMPI_Get_library_version)(version.as_mut_ptr().cast(), &mut len);
        }
        Some(Self { is_initialized: flag != 0, version })
    }

    fn is_open_mpi(&self) -> bool {
        self.version.starts_with(b"Open MPI")
    }

    /// Whether the MPI library has opened the PMI-1 session with the launcher, and so will close
    /// that session.
    pub fn has_pmi_session(&self) -> bool {
        self.is_initialized && !self.is_open_mpi()
    }

    /// A message for the user, if the MPI library speaks no protocol that the launcher offers. Such
    /// a library silently makes each process a job of its own. Call this before Farside loads PMIx.
    pub fn mismatch(&self) -> Option<&'static str> {
        let has_pmi = Protocol::PmiFd.is_offered() || Protocol::PmiPort.is_offered();
        // Slurm sets PMI_JOBID, and Open MPI can be built for Slurm's PMI.
        if self.is_open_mpi() && !Protocol::Pmix.is_offered() && variable("PMI_JOBID").is_none() {
            Some(
                "Open MPI cannot join this launcher's job, so each PE's MPI_COMM_WORLD has one rank; \
                 start the program with Open MPI's mpirun",
            )
        } else if self.version.starts_with(b"MPICH") && !has_pmi && loaded("libpmix").is_empty() {
            Some(
                "this MPICH cannot join a PMIx launcher's job, so each PE's MPI_COMM_WORLD has one \
                 rank; start the program with oshrun or MPICH's mpiexec",
            )
        } else {
            None
        }
    }
}

#[test]
fn the_declarations_match_the_headers() {
    let fact = format!("MPI_MAX_LIBRARY_VERSION_STRING <= {VERSION_CAPACITY}");
    for package in ["mpich", "ompi"] {
        let flags = std::process::Command::new("pkg-config").args(["--cflags", package]).output();
        let flags = String::from_utf8(flags.unwrap().stdout).unwrap();
        let flags: Vec<_> = flags.split_whitespace().collect();
        library::tests::compiles("mpi.h", &flags, std::slice::from_ref(&fact), Api::CALLS);
    }
}
