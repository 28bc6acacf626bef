//! A job with no launcher. Its PEs inherit a file from their parent process, and use the file as
//! their key-value store.

use super::exchange::Exchange;
use crate::error::{Error, Result, cannot};
use crate::os::file::SharedFile;
use crate::pe::Pe;
use crate::sync::lock;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::Signal;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Mutex;

/// The environment variable that holds the file's descriptor, the PE's number and the job's size.
const VARIABLE: &str = "FARSIDE_SEAT";
/// The size of each PE's part of the file. A part holds one byte that counts the PE's fences, and
/// then its `key=value` words.
const PART_SIZE: usize = 8192;

/// Sets `command` up to start as `pe` in a job of `size` PEs that share `file`. The PE is killed if
/// the calling thread ends.
pub fn pass_job_to(
    command: &mut Command,
    file: &SharedFile,
    pe: Pe,
    size: usize,
) -> std::io::Result<()> {
    let fd = file.fd()?.try_clone_to_owned()?;
    command.env(VARIABLE, format!("{} {} {size}", fd.as_raw_fd(), pe.0));
    // The PE must not connect to the launcher that started its parent.
    command.env_remove("PMI_FD").env("PMI_RANK", pe.0.to_string());
    let prepare = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        Ok(fcntl(&fd, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?)
    };
    // SAFETY: `prepare` only makes system calls: it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
    Ok(())
}

pub struct Inherited {
    /// Never closed, since a second [`Self::connect`] would find the same descriptor.
    file: ManuallyDrop<File>,
    me: Pe,
    size: usize,
    /// How many fences this PE has entered, and the `key=value` words that it has put.
    own: Mutex<(u8, String)>,
}

impl Inherited {
    /// The job that this process has inherited, if any.
    pub fn connect() -> Result<Option<Self>> {
        let Some(value) = super::detect::variable(VARIABLE) else { return Ok(None) };
        let take = || {
            let numbers: Vec<u16> =
                value.split(' ').map(|word| word.parse().ok()).collect::<Option<_>>()?;
            let [fd, me, size] = numbers.try_into().ok()?;
            let name = std::fs::read_link(format!("/proc/self/fd/{fd}")).ok()?;
            name.to_str()?.starts_with("/memfd:farside").then_some(())?;
            // SAFETY: the descriptor is open, and the parent left it for this use alone.
            let file = ManuallyDrop::new(unsafe { File::from_raw_fd(fd.into()) });
            // Close it on exec, so that a program which this PE runs cannot join the job as this
            // PE.
            fcntl(&*file, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).ok()?;
            Some(Self { file, me: Pe(me.into()), size: size.into(), own: Mutex::default() })
        };
        let expected = "a job that this process has inherited; unset it in programs that a PE of a test starts";
        take().map(Some).ok_or(Error::BadVariable { name: VARIABLE, value, expected })
    }

    /// Reads the start of a PE's part. Bytes that the PE has not written yet read as zeros.
    fn read<const N: usize>(&self, pe: usize) -> Result<[u8; N]> {
        let mut part = [0; N];
        self.file
            .read_at(&mut part, (pe * PART_SIZE) as u64)
            .map_err(cannot("read the job's file"))?;
        Ok(part)
    }
}

impl Exchange for Inherited {
    fn place(&self) -> Result<(Pe, usize)> {
        Ok((self.me, self.size))
    }

    fn machine_pes(&self, size: usize) -> Result<Vec<usize>> {
        Ok((0..size).collect())
    }

    fn put(&self, key: &str, value: &str) -> Result<()> {
        lock(&self.own).1 += &format!(" {key}={value} ");
        Ok(())
    }

    fn fence(&self) -> Result<()> {
        let (fences, words) = &mut *lock(&self.own);
        assert!(words.len() < PART_SIZE, "a loopback address is short");
        *fences += 1;
        for (bytes, offset) in [(words.as_bytes(), 1), (&[*fences], 0)] {
            self.file
                .write_all_at(bytes, (self.me.0 * PART_SIZE + offset) as u64)
                .map_err(cannot("write the job's file"))?;
        }
        for pe in 0..self.size {
            while self.read(pe)? < [*fences] {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
        Ok(())
    }

    fn get(&self, pe: Pe, key: &str) -> Result<String> {
        let part = self.read::<PART_SIZE>(pe.0)?;
        let value = super::wire::PmiMessage(&String::from_utf8_lossy(&part[1..]))
            .get(key)
            .map(String::from);
        value.ok_or_else(|| Error::Launcher(format!("{pe} has published no {key}")))
    }
}
