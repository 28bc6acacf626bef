//! Requests. A request is a queue and the number of a work item in it, so completing a request is
//! local and frees nothing shared.

use super::any_queue::{AnyQueue, Attempt, Effort};
use super::thread::Agent;
use crate::error::Error;
use crate::progress::described::described;
use crate::progress::poll_list::Pollable;
use crate::progress::subject::Namer;
use crate::progress::waiter::{Awaited, Wait};
use crate::site::Site;
use std::sync::Arc;

/// How a work item ended. When an item fails, the items queued behind it get the same error.
pub type Outcome = Result<(), Arc<Error>>;

/// A queue that knows its agent.
pub(super) trait QueueWithAgent: AnyQueue {
    fn agent(&self) -> &Agent;
}

/// A handle on a work item that has been started.
#[derive(Clone)]
pub struct Request {
    pub(super) queue: Arc<dyn QueueWithAgent>,
    pub(super) number: u64,
    /// Where the program started the item, if the job is inspected.
    pub site: Option<&'static Site>,
}

impl Request {
    /// How the item ended, if it has ended. This does none of the item's work.
    #[inline]
    pub fn outcome(&self) -> Option<Outcome> {
        let state = self.queue.state();
        state.has_finished(self.number).then_some(())?;
        if let Some(observer) = self.site.and_then(|_| self.queue.agent().waiter.observer()) {
            observer.joins_work();
        }
        Some(state.failure(self.number).map_or(Ok(()), Err))
    }

    /// Advances the item without waiting, and returns its outcome if it has ended.
    pub fn test(&self) -> Option<Outcome> {
        if !self.has_finished() {
            self.queue.advance(Effort::Full, self.number);
        }
        if let Err(error) = self.queue.agent().waiter.tested(self.has_finished()) {
            self.queue.abort(error);
        }
        self.outcome()
    }

    #[inline]
    fn has_finished(&self) -> bool {
        self.queue.state().has_finished(self.number)
    }

    /// Advances the item until it has ended.
    pub fn wait(&self) -> Outcome {
        loop {
            if let Some(outcome) = self.outcome() {
                return outcome;
            }
            if self.queue.advance(Effort::Patient, self.number) != Attempt::Progressed {
                let mut is_over = || {
                    self.has_finished()
                        || self.queue.advance(Effort::Full, self.number) == Attempt::Progressed
                };
                let subject =
                    |_: Namer| ("", self.site.map_or(String::new(), |site| format!(" for {site}")));
                let waiter = described(&*self.queue.agent().waiter, subject);
                if let Err(error) = waiter.eventually(Awaited::Anyone, &mut is_over) {
                    self.queue.abort(error);
                }
            }
        }
    }

    /// Advances these requests, and returns the index of one that has ended. Returns `None` if
    /// there are no requests, or if none has ended and `waits` is false.
    pub fn any<'a>(requests: impl Iterator<Item = &'a Self> + Clone, waits: bool) -> Option<usize> {
        let first = requests.clone().next()?;
        let agent = first.queue.agent();
        let ended = || requests.clone().position(Self::has_finished);
        let has_ended = || ended().is_some() || (agent.poll() && ended().is_some());
        let waited = if waits {
            agent.waiter.until(Awaited::Anyone, has_ended)
        } else {
            agent.waiter.tested(has_ended())
        };
        if let Err(error) = waited {
            first.queue.abort(error);
        }
        ended()
    }

    /// Identifies the request's queue. The number is unique while any request of that queue exists.
    pub fn queue(&self) -> usize {
        std::ptr::from_ref(self.queue.state()).addr()
    }

    /// If this request has not ended, fails every pending item of its queue. Collective calls are
    /// left to run, since peers depend on them.
    pub fn give_up(&self) {
        if !self.queue.is_collective() && !self.has_finished() {
            self.queue.abort(Error::GivenUp);
        }
    }
}
