//! Making a team's windows.

use super::handle::{Window, exposed};
use crate::block::element_size;
use crate::error::{InRoutine, Result};
use crate::inspect;
use crate::staging::registry;
use crate::team::Team;
use bytemuck::Pod;
use farside_core::api::window::{self, Members, WindowMemory};
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// # Windows
///
/// All three methods are collective. A member that runs out of memory gets
/// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), and the others then get
/// [`PeerFailed`](crate::ErrorKind::PeerFailed). A window may outlive its team.
impl<'j> Team<'j> {
    fn open(&self, routine: &str, backing: WindowMemory) -> Result<Arc<window::Window>> {
        let registry = registry(routine);
        window::Window::create(registry, Members::of_team(self.core()), Ok((backing, 1)))
            .in_routine(routine)
    }

    /// Makes a window in which this member has `len` elements, all zeros. Peers on the node access
    /// them with loads and stores.
    #[track_caller]
    pub fn window<T: Pod>(&self, len: usize) -> Result<Window<'j, T>> {
        let _call = inspect::enter_on::<T>("Team::window");
        let backing =
            WindowMemory::Allocated(len.saturating_mul(element_size::<T>()), align_of::<T>());
        let core = self.open("Team::window", backing)?;
        core.shared(self.rank())
            .and_then(|own| {
                own.zero();
                core.barrier()
            })
            .in_routine("Team::window")?;
        Ok(Window::new(core, ManuallyDrop::default()))
    }

    /// Makes a window that exposes `elements` in place. [`Window::free`] gives the vector back.
    /// Peers on the node need a system call for each transfer.
    #[track_caller]
    pub fn window_from<T: Pod>(&self, elements: Vec<T>) -> Result<Window<'j, T>> {
        let _call = inspect::enter_on::<T>("Team::window_from");
        let mut elements = ManuallyDrop::new(elements);
        // SAFETY: only `Window::free` takes the vector out of the `ManuallyDrop`. After an error
        // the vector is leaked.
        let backing = WindowMemory::Given(unsafe { exposed(&mut elements) });
        Ok(Window::new(self.open("Team::window_from", backing)?, elements))
    }

    /// Makes a window with no elements, to which each member may [attach](Window::attach) some.
    #[track_caller]
    pub fn dynamic_window<T: Pod>(&self) -> Result<Window<'j, T>> {
        let _call = inspect::enter_on::<T>("Team::dynamic_window");
        Ok(Window::new(
            self.open("Team::dynamic_window", WindowMemory::Dynamic)?,
            ManuallyDrop::default(),
        ))
    }
}
