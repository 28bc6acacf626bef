//! A table from MPI handles to Farside's data about those objects. Lookups normally take no lock.
//!
//! A direct-mapped cache of slots sits in front of a locked map. A handle that gets a slot keeps it
//! until the handle is removed, and a correct program does not use a handle while freeing it. So a
//! reader that finds its handle in a slot also finds the matching value there.

use crate::abi::Handle;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::*};
use std::sync::{Arc, PoisonError, RwLock};

const BITS: u32 = 10;

pub struct HandleTable<T> {
    slots: [(AtomicUsize, AtomicPtr<T>); 1 << BITS],
    /// Owns every value, including those whose slot already belonged to another handle.
    all: RwLock<BTreeMap<usize, Arc<T>>>,
}

impl<T> HandleTable<T> {
    pub const fn new() -> Self {
        Self {
            slots: [const { (AtomicUsize::new(0), AtomicPtr::new(std::ptr::null_mut())) }; _],
            all: RwLock::new(BTreeMap::new()),
        }
    }

    #[inline(always)]
    fn slot(&self, Handle(key): Handle) -> &(AtomicUsize, AtomicPtr<T>) {
        &self.slots[key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BITS)]
    }

    /// The value of `handle`, if it is in the lock-free cache.
    ///
    /// # Safety
    /// The handle is not removed while the result is in use.
    #[inline(always)]
    pub unsafe fn get_cached(&self, handle: Handle) -> Option<&T> {
        let (key, value) = self.slot(handle);
        // SAFETY: `all` keeps the value. The load pairs with the store in `insert`.
        (key.load(Acquire) == handle.0).then(|| unsafe { value.load(Relaxed).as_ref() })?
    }

    /// The value of `handle`, from the cache or else from the map.
    ///
    /// # Safety
    /// As for [`Self::get_cached`].
    #[inline(always)]
    pub unsafe fn get(&self, handle: Handle) -> Option<&T> {
        // SAFETY: the caller's promise.
        unsafe {
            self.get_cached(handle)
                .or_else(|| self.get_shared(handle).map(|value| &*Arc::as_ptr(&value)))
        }
    }

    #[cold]
    pub fn get_shared(&self, handle: Handle) -> Option<Arc<T>> {
        self.all.read().unwrap_or_else(PoisonError::into_inner).get(&handle.0).cloned()
    }

    /// Adds a value, replacing that of any earlier object that had the same handle.
    pub fn insert(&self, handle: Handle, value: Arc<T>) {
        let mut all = self.all.write().unwrap_or_else(PoisonError::into_inner);
        let (key, pointer) = self.slot(handle);
        if [0, handle.0].contains(&key.load(Relaxed)) {
            pointer.store(Arc::as_ptr(&value).cast_mut(), Relaxed);
            key.store(handle.0, Release);
        }
        all.insert(handle.0, value);
    }

    /// Removes `handle`, if `should_remove` accepts its current value.
    pub fn remove(&self, handle: Handle, should_remove: impl FnOnce(&T) -> bool) {
        let mut all = self.all.write().unwrap_or_else(PoisonError::into_inner);
        let (key, pointer) = self.slot(handle);
        if all.get(&handle.0).is_some_and(|value| should_remove(value)) {
            if key.load(Relaxed) == handle.0 {
                pointer.store(std::ptr::null_mut(), Relaxed);
                key.store(0, Release);
            }
            all.remove(&handle.0);
        }
    }

    pub fn values(&self) -> Vec<Arc<T>> {
        self.all.read().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }
}
