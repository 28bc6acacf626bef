//! A waiter that says what its waits are for.

use super::subject::{Subject, about};
use super::waiter::{Awaited, Wait};
use crate::error::Result;

/// A waiter whose waits are for a subject.
#[derive(Clone, Copy)]
pub struct Described<'a, W, F>(&'a W, F);

/// Has the waits of `waiter` be for `subject`.
#[inline(always)]
pub fn described<W, F>(waiter: &W, subject: F) -> Described<'_, W, F>
where
    F: Subject + Copy,
{
    Described(waiter, subject)
}

impl<W: Wait, F: Subject + Copy> Wait for Described<'_, W, F> {
    #[inline(always)]
    fn soon(&self, ready: impl FnMut() -> bool) -> bool {
        self.0.soon(ready)
    }

    #[inline(always)]
    fn eventually(&self, awaited: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        let waiter = self.0;
        about(self.1, move || waiter.eventually(awaited, ready))
    }

    #[inline(always)]
    fn notify_own(&self) {
        self.0.notify_own();
    }

    #[inline(always)]
    fn notify_turn(&self, ticket: u32) {
        self.0.notify_turn(ticket);
    }
}
