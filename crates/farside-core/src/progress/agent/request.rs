//! Requests. One is a queue and a number, so finishing it is local and frees nothing shared.

use super::task::{Attempt, Effort, Task};
use super::thread::Agent;
use crate::error::Error;
use crate::progress::poll_list::Pollable;
use crate::progress::waiter::{Awaited, Wait};
use crate::site::Site;
use std::sync::Arc;

/// How an order ended. The orders behind one that fails share its error.
pub type Outcome = Result<(), Arc<Error>>;

/// A queue that knows its agent.
pub(super) trait Attended: Task {
    fn agent(&self) -> &Agent;
}

/// An order that has been started.
#[derive(Clone)]
pub struct Request {
    pub(super) task: Arc<dyn Attended>,
    pub(super) order: u64,
    /// Where the program started it, if the job is inspected.
    pub site: Option<&'static Site>,
}

impl Request {
    /// How it ended, if it has. This does none of its work.
    #[inline]
    pub fn outcome(&self) -> Option<Outcome> {
        let state = self.task.state();
        state.has_finished(self.order).then(|| state.failure(self.order).map_or(Ok(()), Err))
    }

    /// Does what can be done without waiting, and returns how it ended, if it has.
    pub fn test(&self) -> Option<Outcome> {
        if !self.has_finished() {
            self.task.advance(Effort::Full, self.order);
        }
        if let Err(error) = self.task.agent().waiter.tested(self.has_finished()) {
            self.task.abort(error);
        }
        self.outcome()
    }

    #[inline]
    fn has_finished(&self) -> bool {
        self.task.state().has_finished(self.order)
    }

    /// Does its work until it has ended.
    pub fn wait(&self) -> Outcome {
        loop {
            if let Some(outcome) = self.outcome() {
                return outcome;
            }
            if self.task.advance(Effort::Patient, self.order) != Attempt::Moved {
                let mut is_over = || {
                    self.has_finished()
                        || self.task.advance(Effort::Full, self.order) == Attempt::Moved
                };
                let waiter = &self.task.agent().waiter;
                if let Some((observer, site)) = waiter.observer().zip(self.site) {
                    observer.awaits_request(site);
                }
                if let Err(error) = waiter.eventually(Awaited::Anyone, &mut is_over) {
                    self.task.abort(error);
                }
            }
        }
    }

    /// Does the work of these requests, and returns the index of one that has ended, unless there are
    /// no requests. It does not wait unless `waits`.
    pub fn any<'a>(requests: impl Iterator<Item = &'a Self> + Clone, waits: bool) -> Option<usize> {
        let first = requests.clone().next()?;
        let (agent, ended) = (first.task.agent(), || requests.clone().position(Self::has_finished));
        let has_ended = || ended().is_some() || (agent.poll() && ended().is_some());
        let waited = match waits {
            true => agent.waiter.until(Awaited::Anyone, has_ended),
            false => agent.waiter.tested(has_ended()),
        };
        if let Err(error) = waited {
            first.task.abort(error);
        }
        ended()
    }

    /// A number that is the same for the requests of one queue, while any of them exists.
    pub fn queue(&self) -> usize {
        std::ptr::from_ref(self.task.state()).addr()
    }

    /// Gives up what is pending in its queue, unless that is collective calls.
    pub fn give_up(&self) {
        if !self.task.is_collective() && !self.has_finished() {
            self.task.abort(Error::GivenUp);
        }
    }
}
