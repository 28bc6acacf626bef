//! A mutex with two kinds of caller. A thread that only polls for progress skips the lock while
//! a thread that needs it is waiting, so pollers cannot starve that thread.
//!
//! Every operation between nodes takes one, so unlocking is a plain store: the standard mutex's
//! atomic swap there was over a quarter of the time to issue a small put. The price is that an
//! unlock can miss a thread that is just going to sleep, so each sleep has a short time limit.

use crate::os::sanitizer::Unsanitized;
use crate::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use crate::sync::futex::Futex;
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

/// The mutex. A panic of its holder unlocks it, and does not poison it.
pub struct PollingMutex<T> {
    /// Its word is 1 while the mutex is locked.
    futex: Futex,
    /// How many threads are waiting in [`Self::lock`], and whether any of them may be asleep.
    waiters: AtomicU32,
    has_sleepers: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder of the lock reaches the value.
unsafe impl<T: Send> Sync for PollingMutex<T> {}

/// The locked value. The holder also does other threads' work, under synchronisation that
/// ThreadSanitizer cannot see, so the sanitizers ignore the holder meanwhile.
pub struct Guard<'a, T> {
    mutex: &'a PollingMutex<T>,
    _borrow: PhantomData<&'a mut T>,
    _unsanitized: Unsanitized,
}

impl<T> PollingMutex<T> {
    /// An unlocked mutex.
    pub fn new(value: T) -> Self {
        Self {
            futex: Futex::default(),
            waiters: 0.into(),
            has_sleepers: false.into(),
            value: value.into(),
        }
    }

    #[inline(always)]
    fn lock_if_free(&self) -> Option<Guard<'_, T>> {
        // Pairs with the store in the guard's drop.
        self.futex.word.compare_exchange(0, 1, Acquire, Relaxed).ok()?;
        Some(Guard { mutex: self, _borrow: PhantomData, _unsanitized: Unsanitized::begin() })
    }

    /// Locks the mutex, waiting if necessary.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.lock_if_free().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T> {
        const SPINS: u32 = if cfg!(loom) { 0 } else { 100 };
        const LONGEST_SLEEP: Duration = Duration::from_millis(1);
        self.waiters.fetch_add(1, Relaxed);
        loop {
            for _ in (0..SPINS).take_while(|_| self.futex.word.load(Relaxed) != 0) {
                std::hint::spin_loop();
            }
            if let Some(guard) = self.lock_if_free() {
                self.waiters.fetch_sub(1, Relaxed);
                return guard;
            }
            self.has_sleepers.store(true, Relaxed);
            self.futex.wait(1, LONGEST_SLEEP);
        }
    }

    #[cold]
    fn wake(&self) {
        self.has_sleepers.store(false, Relaxed);
        self.futex.wake_all();
    }

    /// Locks the mutex, unless another thread holds it or is waiting for it.
    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        if self.waiters.load(Relaxed) == 0 { self.lock_if_free() } else { None }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Once a loom model has failed, a call into loom would panic again and abort the process.
        if cfg!(loom) && std::thread::panicking() {
            return;
        }
        self.mutex.futex.word.store(0, Release);
        if self.mutex.has_sleepers.load(Relaxed) {
            self.mutex.wake();
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.mutex.value.get() }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::PollingMutex;

    #[test]
    fn lockers_and_pollers_exclude_each_other() {
        let mutex = PollingMutex::new([0u64; 2]);
        let work = |is_poller: bool| {
            for round in 0..20_000 {
                let mut pair = match is_poller {
                    true => {
                        std::iter::repeat_with(|| mutex.try_lock()).find_map(|guard| guard).unwrap()
                    }
                    false => mutex.lock(),
                };
                pair[0] += 1;
                if round % 1000 == 0 {
                    std::thread::yield_now();
                }
                pair[1] += 1;
                assert_eq!(pair[0], pair[1]);
            }
        };
        std::thread::scope(|scope| {
            [false, false, false, true].map(|is_poller| _ = scope.spawn(move || work(is_poller)))
        });
        assert_eq!(*mutex.lock(), [80_000; 2]);
    }
}
