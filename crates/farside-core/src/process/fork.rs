//! What a forked child keeps of its parent: a copy of the variables, and none of the library's
//! descriptors.

use super::state::{FORKED, INSPECTOR, engine, is_forked};
use crate::memory::statics::Snapshot;
use crate::os::descriptor;
use crate::os::mapping::Sharing;
use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::Ordering::{Release, SeqCst};

thread_local!(static SNAPSHOT: Cell<Option<Snapshot>> = const { Cell::new(None) });

/// Registers fork handlers that give a child its own copy of the program's variables, and make its
/// writes to the heap private. Call this as early as possible: a fork handler that was registered
/// earlier runs in the child while the child still shares the parent's variables.
pub fn watch_forks() {
    extern "C" fn before() {
        let statics = engine().filter(|_| !is_forked()).and_then(|engine| engine.memory.statics());
        // The first use of `SNAPSHOT` allocates, which must happen before the snapshot is taken.
        SNAPSHOT.with(|snapshot| snapshot.set(statics.map(|statics| statics.snapshot())));
    }
    extern "C" fn in_parent() {
        SNAPSHOT.take();
    }
    extern "C" fn in_child() {
        let Some(memory) = engine().filter(|_| !is_forked()).map(|engine| &engine.memory) else {
            return;
        };
        // SAFETY: a child has one thread, and `before` has just taken the snapshot. The private
        // mapping of the heap shows what the shared one did.
        unsafe {
            if let Some((statics, snapshot)) = memory.statics().zip(SNAPSHOT.take()) {
                statics.unshare(snapshot);
            }
            let _ = memory.heap().map_own(memory.heap().own(), Sharing::Private);
        }
        // SAFETY: this is the new child, which never calls the engine or UCX.
        unsafe { descriptor::close_in_child() };
        FORKED.store(true, SeqCst);
        INSPECTOR.store(std::ptr::null_mut(), Release);
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}
