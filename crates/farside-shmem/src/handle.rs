//! Handles of teams and contexts. C sees pointers, but they are numbers that name a slot and one use
//! of it, so a stale or wild handle is an error and never a crash.

use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::*};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A `shmem_team_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct TeamHandle(pub usize);

/// A `shmem_ctx_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct ContextHandle(pub usize);

struct Slot<T> {
    handle: AtomicUsize,
    value: AtomicPtr<T>,
}

struct Spare {
    /// For each slot that has been emptied, the handle of its next use.
    recycled: Vec<usize>,
    /// The slots from this one on have never been used.
    fresh: usize,
}

/// Up to `N` values. A handle is at least `N`, which leaves small numbers for predefined ones.
pub struct Handles<T, const N: usize> {
    slots: [Slot<T>; N],
    spare: Mutex<Spare>,
}

impl<T, const N: usize> Handles<T, N> {
    pub const fn new() -> Self {
        Self {
            slots: [const {
                Slot { handle: AtomicUsize::new(0), value: AtomicPtr::new(std::ptr::null_mut()) }
            }; N],
            spare: Mutex::new(Spare { recycled: Vec::new(), fresh: 0 }),
        }
    }

    fn spare(&self) -> MutexGuard<'_, Spare> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Stores `value`, unless `limit` values, at most `N`, are stored already.
    pub fn insert(&self, value: T, limit: usize) -> Option<usize> {
        let mut spare = self.spare();
        let handle = spare.recycled.pop().or_else(|| {
            let index = Some(spare.fresh).filter(|&index| index < limit)?;
            spare.fresh += 1;
            Some(N + index)
        })?;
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
        // SAFETY: the pointer is null or a live box, which `remove`'s callers free only when unused.
        unsafe { slot.value.load(Relaxed).as_ref() }
    }

    /// # Safety
    /// Nothing refers to the value.
    pub unsafe fn remove(&self, handle: usize) -> Option<T> {
        // SAFETY: the caller's promise.
        unsafe { self.take(&mut self.spare(), handle) }
    }

    /// # Safety
    /// Nothing refers to a value that is `chosen`.
    pub unsafe fn remove_all(&self, chosen: impl Fn(&T) -> bool) -> Vec<T> {
        let mut spare = self.spare();
        let handles = self.slots[..spare.fresh].iter().map(|slot| slot.handle.load(Relaxed));
        let handles = handles.filter(|&handle| self.get(handle).is_some_and(&chosen));
        // SAFETY: the caller's promise.
        handles.filter_map(|handle| unsafe { self.take(&mut spare, handle) }).collect()
    }

    unsafe fn take(&self, spare: &mut Spare, handle: usize) -> Option<T> {
        self.get(handle)?;
        let slot = &self.slots[handle % N];
        slot.handle.store(0, Relaxed);
        spare.recycled.push(handle + N);
        // SAFETY: `insert` boxed it, the lock lets one thread take it, and nothing refers to it.
        Some(*unsafe { Box::from_raw(slot.value.swap(std::ptr::null_mut(), Relaxed)) })
    }
}
