//! Memory handles, which expose a vector to peers temporarily, with no collective call and no
//! address lookup.

use super::handle::{Window, exposed};
use crate::error::Result;
use bytemuck::{Pod, Zeroable};
use farside_core::api::window;
use std::fmt;
use std::mem::ManuallyDrop;

/// Identifies a [`Grant`] to the ranks of its window. A handle is 48 bytes of plain data, so it can
/// be sent by any means.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct MemoryHandle(window::MemoryHandle);

// SAFETY: it is a transparent wrapper of plain data.
unsafe impl Zeroable for MemoryHandle {}
// SAFETY: as above.
unsafe impl Pod for MemoryHandle {}

const _: () = assert!(size_of::<MemoryHandle>() == 48);

/// A vector that the ranks of a window may access. It comes from [`Window::grant`].
///
/// Once the grant has been released or dropped, a transfer through its handle fails and writes
/// nothing. Across nodes, the error may not be reported until the flush.
pub struct Grant<'w, T> {
    core: &'w window::Window,
    handle: MemoryHandle,
    elements: Vec<T>,
}

impl<T> Grant<'_, T> {
    /// The handle that a peer passes to [`Window::view`].
    pub fn handle(&self) -> MemoryHandle {
        self.handle
    }

    /// Takes the vector back. It waits only for the copies that are under way.
    pub fn release(mut self) -> Vec<T> {
        // Dropping `self` revokes the handle before the caller receives the vector.
        std::mem::take(&mut self.elements)
    }
}

impl<T> Drop for Grant<'_, T> {
    fn drop(&mut self) {
        // This fails only if the window has been freed, and then no peer can access the vector.
        let _ = self.core.revoke(self.handle.0);
    }
}

impl<T> fmt::Debug for Grant<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant").field("len", &self.elements.len()).finish_non_exhaustive()
    }
}

/// # Memory handles
///
/// ```
/// # farside::run(|job| {
/// let window = job.world().dynamic_window::<u32>()?;
/// let inbox = window.grant(vec![0; job.pes()])?;
/// let first = window.view(job.world().broadcast_value(inbox.handle(), 0)?)?;
/// window.fence()?;
/// first.put(0, job.pe(), &[7])?;
/// window.fence()?;
/// assert!(job.pe() != 0 || inbox.release() == vec![7; job.pes()]);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
impl<T: Pod> Window<'_, T> {
    /// Exposes `elements` to any rank of the window that has the grant's handle. Does not wait for
    /// other ranks.
    ///
    /// # Errors
    /// If there is no memory to record the grant.
    #[track_caller]
    pub fn grant(&self, mut elements: Vec<T>) -> Result<Grant<'_, T>> {
        // SAFETY: the grant revokes the handle before it returns or drops the vector.
        let handle =
            self.call("Window::grant", |core| core.grant(unsafe { exposed(&mut elements) }))?;
        Ok(Grant { core: &self.core, handle: MemoryHandle(handle), elements })
    }

    /// Makes a window of just the elements that `handle` names, on the rank that granted them. The
    /// view shares this window's epochs and flushes. Does not wait for other ranks.
    ///
    /// # Errors
    /// If `handle` does not belong to this window.
    #[track_caller]
    pub fn view(&self, MemoryHandle(handle): MemoryHandle) -> Result<Window<'_, T>> {
        let core = self.call("Window::view", |_| self.core.view(handle, handle.bytes(), 1))?;
        Ok(Window::new(core, ManuallyDrop::default()))
    }
}
