//! Making a buffer of the program's own symmetric.

use crate::call::Call;
use crate::plan::edit::status;
use farside_core::api::window::{RegisteredBuffer, WindowRegistry};
use farside_core::api::{Fault, IndirectRegion, Kind, Tag, lock};
use std::sync::{Arc, Mutex};

/// In the order of their registration, which is the same on every PE.
static BUFFERS: Mutex<Vec<Arc<RegisteredBuffer>>> = Mutex::new(Vec::new());

pub unsafe fn register(call: Call, buffer: *mut u8, size: usize) -> i32 {
    let registry = call.must(WindowRegistry::of_process(call.engine()));
    // SAFETY: the C contract.
    let registered =
        unsafe { RegisteredBuffer::register(registry, buffer.expose_provenance(), size) };
    status(call, registered.map(|registered| lock(&BUFFERS).push(registered)))
}

pub fn unregister(call: Call, buffer: *mut u8) -> i32 {
    let mut buffers = lock(&BUFFERS);
    let index = buffers.iter().position(|known| known.addresses().start == buffer.addr());
    call.engine().world.complete_for_barrier();
    let all = call.engine().world.extremes(Tag::new(Kind::Heap, 7), index.unwrap_or(usize::MAX));
    let outcome =
        match (index, call.must(all)) {
            (None, _) => Err(Fault::Argument
                .of(format_args!("{buffer:p} is not the start of a registered buffer"))),
            (Some(index), [least, most]) if least == most => buffers.remove(index).unregister(),
            _ => Err(Fault::Argument.of("the PEs do not all give the same registered buffer")),
        };
    status(call, outcome)
}

/// Ends the registrations that are left.
///
/// # Safety
/// Every PE has finalized, and this PE's plans have ended.
pub unsafe fn abandon_all() {
    // SAFETY: the caller's promise.
    lock(&BUFFERS).drain(..).for_each(|buffer| unsafe { buffer.abandon() });
}
