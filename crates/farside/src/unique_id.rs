//! Starting a job without a launcher.

use crate::error::{InRoutine, Result};
use farside_core::api::{self, process};
use std::fmt;

/// Names a job whose processes some other program starts. One process makes the id, and passes it to the others.
///
/// The id holds a secret, and whoever has it can join the job. It serves one start-up.
///
/// ```no_run
/// # fn main() -> farside::Result<()> {
/// # let (pe, pes) = (0, 1);
/// let bytes = farside::UniqueId::new()?.to_bytes();
/// // Each process gets the bytes, its own number, and the number of processes.
/// farside::UniqueId::from_bytes(bytes).run(pe, pes, |job| job.barrier())
/// # }
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; 128]);

impl UniqueId {
    /// Makes an id. This process then listens for the PEs on a TCP port, and must live until they have all joined. It need
    /// not be a PE itself.
    ///
    /// # Errors
    /// If the system refuses the port or a thread.
    pub fn new() -> Result<Self> {
        api::serve_rendezvous().map(|id| Self(bytemuck::cast(id))).in_routine("UniqueId::new")
    }

    /// The id, in a form that any channel can carry.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0
    }

    /// The id that [`to_bytes`](Self::to_bytes) has given. Other bytes make [`run`](Self::run) fail.
    pub fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(bytes)
    }

    /// Like [`farside::run`](crate::run()), as PE `pe` of the `pes` in this id's job. A later `farside::run` joins the same job again.
    ///
    /// # Errors
    /// Also fails if this process has joined a job before, or if some PE has not come within
    /// `FARSIDE_NETWORK_TIMEOUT`. The message then names that PE, and the process may try again with a new id.
    #[track_caller]
    pub fn run<T, E: From<crate::Error>>(
        self,
        pe: usize,
        pes: usize,
        program: impl FnOnce(&crate::Job) -> Result<T, E>,
    ) -> Result<T, E> {
        process::meet(&bytemuck::cast(self.0), api::Pe(pe), pes).in_routine("UniqueId::run")?;
        crate::run(program)
    }
}

/// Leaves the secret out.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId").finish_non_exhaustive()
    }
}
