//! Registered buffers: memory of the program's own that OpenSHMEM's routines treat as symmetric. Each is a window of all PEs.
//!
//! Invariant: every operation is complete at its target when it returns, so no quiet or barrier has to know of the window.

use super::agreement::Members;
use super::create::WindowMemory;
use super::handle::Window;
use super::lock::LockType;
use super::registry::WindowRegistry;
use super::transfer::Transfer;
use crate::context::indirect::IndirectRegion;
use crate::context::route::Route;
use crate::error::{Fault, Result};
use crate::kernel::accumulate::{Function, Opcode};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::os::cross_memory::is_readable;
use crate::pe::Pe;
use crate::protocol::stream::Action;
use crate::team::tag::{Kind, Tag};
use std::ops::Range;
use std::sync::Arc;

/// One PE's side of a registered buffer.
pub struct RegisteredBuffer {
    window: Arc<Window>,
    addresses: Range<usize>,
}

impl RegisteredBuffer {
    /// Registers the `len` bytes at `address`. All PEs call it together, and all succeed or all fail.
    ///
    /// # Safety
    /// The bytes stay valid until [`Self::unregister`] or [`Self::abandon`].
    pub unsafe fn register(
        registry: &'static WindowRegistry,
        address: usize,
        len: usize,
    ) -> Result<Arc<Self>> {
        let engine = registry.engine;
        engine.world.complete_for_barrier();
        let [least, most] = engine.world.extremes(Tag::new(Kind::Heap, 6), len)?;
        let refuse = |problem: &str| {
            Err(Fault::Argument
                .of(format_args!("the buffer of {len} bytes at {address:#x} {problem}")))
        };
        let is_symmetric = |address| engine.memory.locate_shared(address, 1).is_some();
        let requested = match address.checked_add(len).filter(|&end| end <= isize::MAX as usize) {
            _ if least != most => {
                refuse(&format!("must have one size on all PEs, and not {least} to {most}"))
            }
            _ if address == 0 || len == 0 => refuse("is null or empty"),
            None => refuse("runs past the end of the address space"),
            Some(end)
                if is_symmetric(address)
                    || is_symmetric(end - 1)
                    || engine.indirect.find(address, len).is_some() =>
            {
                refuse("overlaps memory that is symmetric already")
            }
            Some(end) if !is_readable(address) || !is_readable(end - 1) => {
                refuse("is not memory that the CPU can read")
            }
            // SAFETY: the caller's promise.
            Some(_) => Ok(WindowMemory::Given(unsafe {
                Bytes::new(std::ptr::with_exposed_provenance(address), len)
            })),
        };
        let window = Window::create(
            registry,
            Members::of_team(&engine.world),
            requested.map(|memory| (memory, 1)),
        )?;
        window.lock_all(LockType::Unchecked)?;
        let buffer = Arc::new(Self { window, addresses: address..address + len });
        engine.indirect.add(buffer.clone());
        Ok(buffer)
    }

    /// Ends the registration. All PEs call it together.
    pub fn unregister(&self) -> Result<()> {
        self.window.registry().engine.indirect.remove(self.addresses());
        self.window.unlock_all()?;
        self.window.close().map(|()| self.window.dispose())
    }

    /// Ends the registration without waiting for a peer.
    ///
    /// # Safety
    /// No PE is using the buffer, or will use it.
    pub unsafe fn abandon(&self) {
        self.window.registry().engine.indirect.remove(self.addresses());
        // SAFETY: the caller's promise, and the module's invariant.
        unsafe { self.window.abandon() }
    }
}

impl IndirectRegion for RegisteredBuffer {
    fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    fn is_on_device(&self) -> bool {
        false
    }

    fn perform(&self, route: Route, pe: Pe, offset: usize, action: Action) -> Result<()> {
        let len = action.extent();
        let transfer = |opcode, source: Option<Bytes<Read>>, result: Option<Bytes<Write>>| {
            // The window's stream is not the context's, so the context's fences would not order this write.
            if source.is_some() {
                route.quiet_on(pe);
            }
            let transfer = Transfer::contiguous(opcode, (pe.0, offset), len, source, result);
            // SAFETY: the flush follows at once.
            let outcome = unsafe { self.window.start_transfer(&transfer, None) };
            outcome.and(self.window.flush(Some(pe.0)))
        };
        match action {
            Action::Put(source, _) => transfer(Opcode::Put, Some(source), None),
            Action::Get(dest) => transfer(Opcode::Get, None, Some(dest)),
            Action::Load(dest) => transfer(Opcode::on_word(len, Function::Keep), None, Some(dest)),
            Action::Atomic(_, atomic, old) => {
                atomic.as_accumulate(len, |opcode, operand| transfer(opcode, Some(operand), old))
            }
        }
    }
}
