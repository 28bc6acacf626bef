//! The interface to a launcher, whatever protocol it speaks.

use crate::error::Result;
use crate::pe::Pe;

/// A launcher's services: a key-value store for short strings, a barrier, and ending the job.
pub trait Exchange: Send + Sync {
    /// This PE, and the job's size.
    fn place(&self) -> Result<(Pe, usize)>;
    /// The PEs on this PE's machine, in any order.
    fn machine_pes(&self, size: usize) -> Result<Vec<usize>>;
    /// Publishes a value of up to 900 letters and digits. Each PE has its own set of keys.
    fn put(&self, key: &str, value: &str) -> Result<()>;
    /// Waits for all PEs. What they have published can then be read.
    fn fence(&self) -> Result<()>;
    /// Waits for all PEs, none of which has published anything since the last fence.
    fn barrier(&self) -> Result<()> {
        self.fence()
    }
    /// Reads what a PE has published.
    fn get(&self, pe: Pe, key: &str) -> Result<String>;
    /// Tells the launcher's client that all PEs have joined, and that the store will not be used
    /// again.
    fn started(&self) -> Result<()> {
        Ok(())
    }
    /// Tells the launcher that this process has finished with the job. Failures are ignored, since
    /// the process is leaving anyway.
    fn finalize(&self) {}
    /// Whether [`Self::resume`] can undo a [`Self::finalize`].
    fn can_resume(&self) -> bool {
        false
    }
    /// Tells the launcher that this process uses the job again.
    fn resume(&self) -> Result<()> {
        Ok(())
    }
    /// Whether [`Self::abort`] leaves the PEs no time to exit by themselves.
    fn kills_at_once(&self) -> bool {
        false
    }
    /// Asks for the job to be ended with `status`.
    fn abort(&self, _status: i32) {}
}
