//! Memory handles: a vector that peers reach for a while, with no collective call and no lookup.

use super::handle::{Window, exposed};
use crate::error::Result;
use bytemuck::{Pod, Zeroable};
use farside_core::api::window;
use std::fmt;
use std::mem::ManuallyDrop;

/// Names a [`Grant`] for the ranks of its window. It is plain data of 48 bytes, so send it by any means.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct MemoryHandle(window::MemoryHandle);

// SAFETY: it is a transparent wrapper of plain data.
unsafe impl Zeroable for MemoryHandle {}
// SAFETY: as above.
unsafe impl Pod for MemoryHandle {}

const _: () = assert!(size_of::<MemoryHandle>() == 48);

/// A vector that the ranks of a window may reach. It comes from [`Window::grant`].
///
/// Once it has been released or dropped, a transfer through its handle is an error and writes nothing.
/// Across nodes that error may come at the flush.
pub struct Grant<'w, T> {
    core: &'w window::Window,
    handle: MemoryHandle,
    elements: Vec<T>,
}

impl<T> Grant<'_, T> {
    /// What a peer needs for [`Window::view`].
    pub fn handle(&self) -> MemoryHandle {
        self.handle
    }

    /// Takes the vector back. It waits only for the copies that are under way.
    pub fn release(mut self) -> Vec<T> {
        // The drop ends the handle before the caller has the vector.
        std::mem::take(&mut self.elements)
    }
}

impl<T> Drop for Grant<'_, T> {
    fn drop(&mut self) {
        // It fails only if the window has been freed, and then no peer is left either.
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
    /// Lets the window's ranks reach `elements`, once they have the handle. It waits for nobody.
    ///
    /// # Errors
    /// If there is no memory to keep track of it.
    #[track_caller]
    pub fn grant(&self, mut elements: Vec<T>) -> Result<Grant<'_, T>> {
        // SAFETY: the grant ends the handle before it gives the vector up.
        let handle =
            self.call("Window::grant", |core| core.grant(unsafe { exposed(&mut elements) }))?;
        Ok(Grant { core: &self.core, handle: MemoryHandle(handle), elements })
    }

    /// A window of just the elements that `handle` names, on the rank that has granted them. It shares this
    /// window's epochs and flushes, and waits for nobody.
    ///
    /// # Errors
    /// If it is no handle of this window.
    #[track_caller]
    pub fn view(&self, MemoryHandle(handle): MemoryHandle) -> Result<Window<'_, T>> {
        let core = self.call("Window::view", |_| self.core.view(handle, handle.bytes(), 1))?;
        Ok(Window::new(core, ManuallyDrop::default()))
    }
}
