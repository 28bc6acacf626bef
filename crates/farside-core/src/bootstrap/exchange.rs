//! What a launcher does for a job's processes.

use crate::error::Result;
use crate::pe::Pe;

/// A launcher's store of short strings, and its say over the job's end.
pub trait Exchange: Send + Sync {
    /// This PE, and the job's size.
    fn place(&self) -> Result<(Pe, usize)>;
    /// For each PE, a number that is the same for those on one machine.
    fn machines(&self, size: usize) -> Result<Vec<u32>>;
    /// Publishes a value of up to 900 letters and digits, under a key that is this PE's.
    fn put(&self, key: &str, value: &str) -> Result<()>;
    /// Waits for all PEs. What they have published can then be read.
    fn fence(&self) -> Result<()>;
    /// Reads what a PE has published.
    fn get(&self, pe: Pe, key: &str) -> Result<String>;
    /// Says that all PEs have joined, and that the store will not be used again.
    fn started(&self) -> Result<()> {
        Ok(())
    }
    /// Says that this process has finished with the job. It is leaving, so it ignores a failure.
    fn finalize(&self) {}
    /// Whether [`Self::resume`] can take that back.
    fn can_resume(&self) -> bool {
        false
    }
    /// Says that this process uses the job again.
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
