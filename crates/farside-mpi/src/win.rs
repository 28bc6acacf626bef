//! What an `MPI_Win` handle refers to: an engine window, and the host's stand-in for it.

use crate::abi::Handle;
use crate::failure::{HandlerOwner, Result, call};
use crate::handle_table::HandleTable;
use crate::hints::Hints;
use crate::instance::Instance;
use crate::stand_in::StandIn;
use farside_core::api::stack::with_enough_stack;
use farside_core::api::window::Window;
use farside_core::api::{CallGuard, Caller, Inspector, Site};
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

pub static WINDOWS: HandleTable<Win> = HandleTable::new();

/// The values of the predefined attributes. The program gets pointers to them.
#[derive(Clone, Copy)]
pub struct Attributes {
    pub base: usize,
    pub size: isize,
    pub unit: c_int,
    pub flavour: c_int,
    pub model: c_int,
}

pub struct Win {
    pub window: Arc<Window>,
    pub handle: Handle,
    pub is_stand_in_collective: bool,
    pub group: Handle,
    pub attributes: Attributes,
    pub hints: Mutex<Hints>,
    pub instance: &'static Instance,
    inspector: Option<&'static Inspector>,
    /// Whether its routines may call UCX or an inspector, which need a large stack.
    needs_large_stack: bool,
}

impl Win {
    /// Enters `window` in [`WINDOWS`] under the handle of `stand_in`, and returns that handle.
    /// Takes ownership of `group`.
    pub fn register(
        window: Arc<Window>,
        stand_in: StandIn,
        instance: &'static Instance,
        group: Handle,
        attributes: Attributes,
        hints: Hints,
    ) -> Handle {
        let inspector = instance.registry.engine.world.inspector().map(|inspector| &**inspector);
        let needs_large_stack = inspector.is_some() || instance.registry.engine.network().is_some();
        let (is_stand_in_collective, handle) = (stand_in.is_collective, stand_in.keep());
        WINDOWS.insert(
            handle,
            Arc::new(Self {
                window,
                handle,
                is_stand_in_collective,
                group,
                attributes,
                hints: hints.into(),
                instance,
                inspector,
                needs_large_stack,
            }),
        );
        handle
    }

    /// A new handle to the window's group.
    pub fn copy_group(&self) -> Result<Handle> {
        let mut copy = Handle(0);
        // SAFETY: the group lives as long as the window.
        unsafe { call!(Group_union(self.group, self.group, &mut copy)) }.map(|()| copy)
    }

    /// Frees the stand-in and forgets the window. The program's attribute callbacks run inside the
    /// host's `MPI_Win_free` and may still query the window, so it is removed only afterwards.
    pub fn unregister(&self) -> Result<()> {
        // SAFETY: both handles are this window's, and are not used again.
        unsafe {
            call!(Win_free(&mut { self.handle }))?;
            // The host may already have reused the handle for another thread's new window.
            WINDOWS.remove(self.handle, |win| std::ptr::eq(win, self));
            self.window.dispose();
            call!(Group_free(&mut { self.group }))
        }
    }

    /// Runs the body of a routine, raises any error on this window, and returns the MPI error code.
    #[inline(always)]
    pub fn run(&self, routine: &'static str, body: impl FnOnce() -> Result<()>) -> c_int {
        if self.needs_large_stack {
            self.run_on_large_stack(routine, body)
        } else {
            self.code_of(routine, body())
        }
    }

    #[inline(never)]
    fn run_on_large_stack(
        &self,
        routine: &'static str,
        body: impl FnOnce() -> Result<()>,
    ) -> c_int {
        with_enough_stack(|| {
            let _call = self.inspector.and_then(|inspector| Self::enter(inspector, routine));
            self.code_of(routine, body())
        })
    }

    #[inline(always)]
    fn code_of(&self, routine: &str, outcome: Result<()>) -> c_int {
        outcome
            .map_or_else(|failure| failure.raise(routine, HandlerOwner::Win(self.handle)), |()| 0)
    }

    #[cold]
    #[inline(never)]
    pub fn enter(
        inspector: &'static Inspector,
        routine: &'static str,
    ) -> Option<CallGuard<'static>> {
        let call_site = || {
            if inspector.checks() || inspector.traces() {
                farside_caller::place(routine)
            } else {
                ""
            }
        };
        inspector.enter(|| Site::of(routine, "", Caller::Named(call_site())))
    }
}
