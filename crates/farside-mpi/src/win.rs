//! A window of the program: the engine's, and the empty one of the host that lends it a handle.

use crate::abi::Handle;
use crate::fabric::Fabric;
use crate::failure::{Blamed, Result, call};
use crate::hints::Hints;
use crate::registry::Registry;
use crate::stand_in::StandIn;
use farside_core::api::stack::with_room;
use farside_core::api::window::Window;
use farside_core::api::{CallGuard, Caller, Inspector, Site};
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

pub static WINDOWS: Registry<Win> = Registry::new();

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
    pub fabric: &'static Fabric,
    inspector: Option<&'static Inspector>,
    /// Whether its routines may call UCX or an inspector, which need a large stack.
    has_deep_calls: bool,
}

impl Win {
    /// Gives a window of the engine the handle of `stand_in`. It takes `group` over.
    pub fn register(
        window: Arc<Window>,
        stand_in: StandIn,
        fabric: &'static Fabric,
        group: Handle,
        attributes: Attributes,
        hints: Hints,
    ) -> Handle {
        let inspector = fabric.registry.engine.world.inspector().map(|inspector| &**inspector);
        let has_deep_calls = inspector.is_some() || fabric.registry.engine.network.is_some();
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
                fabric,
                inspector,
                has_deep_calls,
            }),
        );
        handle
    }

    /// A new handle of its group.
    pub fn copy_group(&self) -> Result<Handle> {
        let mut copy = Handle(0);
        // SAFETY: the group lives as long as the window.
        unsafe { call!(Group_union(self.group, self.group, &mut copy)) }.map(|()| copy)
    }

    /// Frees the host's side. The program's callbacks run meanwhile, and may still ask about the window.
    pub fn unregister(&self) -> Result<()> {
        // SAFETY: both handles are this window's, and are not used again.
        unsafe {
            call!(Win_free(&mut { self.handle }))?;
            // Another thread may have got the same handle by now.
            WINDOWS.remove(self.handle, |win| std::ptr::eq(win, self));
            self.window.dispose();
            call!(Group_free(&mut { self.group }))
        }
    }

    /// Runs the body of a routine, and returns its code.
    #[inline(always)]
    pub fn run(&self, routine: &'static str, body: impl FnOnce() -> Result<()>) -> c_int {
        if self.has_deep_calls {
            self.run_deep(routine, body)
        } else {
            self.code_of(routine, body())
        }
    }

    #[inline(never)]
    fn run_deep(&self, routine: &'static str, body: impl FnOnce() -> Result<()>) -> c_int {
        with_room(|| {
            let _call = self.inspector.and_then(|inspector| Self::enter(inspector, routine));
            self.code_of(routine, body())
        })
    }

    #[inline(always)]
    fn code_of(&self, routine: &str, outcome: Result<()>) -> c_int {
        outcome.map_or_else(|failure| failure.raise(routine, Blamed::Win(self.handle)), |()| 0)
    }

    #[cold]
    #[inline(never)]
    fn enter(inspector: &'static Inspector, routine: &'static str) -> Option<CallGuard<'static>> {
        let place =
            || if inspector.checks() || inspector.traces() { farside_caller::place() } else { "" };
        inspector.enter(|| Site::of(routine, "", Caller::Named(place())))
    }
}
