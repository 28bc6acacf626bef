//! Handles of teams, contexts, plans, requests and mailboxes.
//!
//! C sees a handle as a pointer, but it is a number that encodes a slot and that slot's generation.
//! A stale or wild handle is therefore reported as an error and never causes a crash.

use farside_core::api::lock;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::*};
use std::sync::{Mutex, MutexGuard};

/// A `shmem_team_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct TeamHandle(pub usize);

/// A `shmem_ctx_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct ContextHandle(pub usize);

/// A `shmem_req_h`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct RequestHandle(pub usize);

/// A `shmemx_plan_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct PlanHandle(pub usize);

/// A `shmemx_mailbox_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct MailboxHandle(pub usize);

struct HandleEntry<T> {
    handle: AtomicUsize,
    /// While the slot is empty, the next entry of the free list, encoded like
    /// `FreeSlots::recycled`.
    next: AtomicUsize,
    value: AtomicPtr<T>,
}

struct FreeSlots {
    /// The head of the free list: the next handle of the most recently emptied slot, or 0 if the
    /// list is empty.
    recycled: usize,
    /// The slots from this one on have never been used.
    fresh: usize,
}

/// A table of up to `N` values. Every handle is at least `N`, which leaves small numbers for the
/// predefined handles. A new table is all zeros, so it takes no room in the library's file.
pub struct Handles<T, const N: usize> {
    slots: [HandleEntry<T>; N],
    free_slots: Mutex<FreeSlots>,
}

impl<T, const N: usize> Handles<T, N> {
    pub const fn new() -> Self {
        Self {
            slots: [const {
                HandleEntry {
                    handle: AtomicUsize::new(0),
                    next: AtomicUsize::new(0),
                    value: AtomicPtr::new(std::ptr::null_mut()),
                }
            }; N],
            free_slots: Mutex::new(FreeSlots { recycled: 0, fresh: 0 }),
        }
    }

    fn free_slots(&self) -> MutexGuard<'_, FreeSlots> {
        lock(&self.free_slots)
    }

    /// Stores `value` and returns its handle, or `None` if the table already holds `limit` values.
    /// `limit` is at most `N`.
    pub fn insert(&self, value: T, limit: usize) -> Option<usize> {
        let mut free_slots = self.free_slots();
        let handle = match free_slots.recycled {
            0 if free_slots.fresh == limit => return None,
            0 => {
                free_slots.fresh += 1;
                N + free_slots.fresh - 1
            }
            handle => {
                free_slots.recycled = self.slots[handle % N].next.load(Relaxed);
                handle
            }
        };
        self.slots[handle % N].value.store(Box::into_raw(Box::new(value)), Relaxed);
        self.slots[handle % N].handle.store(handle, Release); // Pairs with the load in `get`.
        Some(handle)
    }

    #[inline(always)]
    pub fn get(&self, handle: usize) -> Option<&T> {
        let slot = &self.slots[handle % N];
        if slot.handle.load(Acquire) != handle {
            return None;
        }
        // SAFETY: the pointer is null or a live box, which `remove`'s callers free only when
        // unused.
        unsafe { slot.value.load(Relaxed).as_ref() }
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots[..self.free_slots().fresh]
            .iter()
            .filter_map(|slot| self.get(slot.handle.load(Relaxed)))
    }

    /// # Safety
    /// Nothing refers to the value.
    pub unsafe fn remove(&self, handle: usize) -> Option<T> {
        // SAFETY: the caller's promise.
        unsafe { self.take(&mut self.free_slots(), handle) }
    }

    /// # Safety
    /// Nothing refers to a value that is `chosen`.
    pub unsafe fn remove_all(&self, chosen: impl Fn(&T) -> bool) -> Vec<T> {
        let mut free_slots = self.free_slots();
        let handles = self.slots[..free_slots.fresh].iter().map(|slot| slot.handle.load(Relaxed));
        let handles = handles.filter(|&handle| self.get(handle).is_some_and(&chosen));
        // SAFETY: the caller's promise.
        handles.filter_map(|handle| unsafe { self.take(&mut free_slots, handle) }).collect()
    }

    unsafe fn take(&self, free_slots: &mut FreeSlots, handle: usize) -> Option<T> {
        self.get(handle)?;
        let slot = &self.slots[handle % N];
        slot.handle.store(0, Relaxed);
        slot.next.store(std::mem::replace(&mut free_slots.recycled, handle + N), Relaxed);
        // SAFETY: `insert` boxed it, the lock lets one thread take it, and nothing refers to it.
        Some(*unsafe { Box::from_raw(slot.value.swap(std::ptr::null_mut(), Relaxed)) })
    }
}
