//! Loom models of queues, requests and the agent. They run the real [`Agent`], with its thread's
//! real loop. See `crate::models` for the conventions.
//!
//! The race between `Queue::start` and `Agent::unlist` depends on `SeqCst` accesses. Loom does not
//! model those in full, but it has the one rule that this race needs: a `SeqCst` load never reads a
//! `SeqCst` store that a later `SeqCst` store has overwritten. An atomic's initial value does not
//! count as such a store, so the models of that race first run one work item through the queue.

use super::any_queue::AnyQueue;
use super::{Agent, Effort, Executor, Outcome, Queue, Request, WorkStatus};
use crate::error::{Error, Result};
use crate::progress::node_table::NodeTable;
use crate::progress::poll_list::Pollable;
use crate::progress::waiter::Waiter;
use loom::cell::Cell as Plain;
use loom::sync::mpsc::{Sender, channel};
use loom::thread::spawn;
use std::sync::{Arc, Mutex};

/// What happened to a work item.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Ran(usize),
    Dropped(usize),
    Abandoned,
}

/// A queue of [`Item`]s, and what they leave behind.
struct Fixture {
    agent: Arc<Agent>,
    queue: Arc<Queue<ItemExecutor>>,
    results: Arc<Results>,
}

#[derive(Default)]
struct Results {
    /// The buffer that each item borrows from its owner. Running the item adds 1.
    buffers: [Plain<u64>; 3],
    /// Loom cannot see this mutex, so it adds no ordering that could hide a bug.
    events: Mutex<Vec<Event>>,
}

// SAFETY: loom runs one thread at a time, and reports the races that would make this unsound.
unsafe impl Sync for Results {}

impl Results {
    fn record(&self, event: Event) {
        self.events.lock().unwrap().push(event);
    }

    fn events(&self) -> Vec<Event> {
        self.events.lock().unwrap().clone()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    /// It finishes with any effort, so possibly inside `Queue::start`.
    Small,
    /// It needs more effort than `Queue::start` gives.
    Large,
    /// As `Large`, but it fails after it has written its buffer.
    Failing,
}

struct Item {
    id: usize,
    behaviour: Behaviour,
    results: Arc<Results>,
    /// Told when the item has run, for an owner that blocks instead of helping.
    on_run: Option<Sender<()>>,
}

impl Drop for Item {
    fn drop(&mut self) {
        // An item may use its buffer until it is dropped.
        if !std::thread::panicking() {
            self.results.buffers[self.id].set(self.results.buffers[self.id].get());
            self.results.record(Event::Dropped(self.id));
        }
    }
}

struct ItemExecutor {
    results: Arc<Results>,
    steps_taken: u64,
}

impl Executor for ItemExecutor {
    type Work = Item;
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, item: &mut Item, effort: Effort) -> Result<WorkStatus> {
        if item.behaviour != Behaviour::Small && effort == Effort::Light {
            return Ok(WorkStatus::Paused);
        }
        let buffer = &self.results.buffers[item.id];
        buffer.set(buffer.get() + 1);
        self.results.record(Event::Ran(item.id));
        self.steps_taken += 1;
        if let Some(on_run) = &item.on_run {
            on_run.send(()).unwrap();
        }
        if item.behaviour == Behaviour::Failing {
            Err(Error::GivenUp)
        } else {
            Ok(WorkStatus::Done)
        }
    }

    fn steps_taken(&self) -> u64 {
        self.steps_taken
    }

    fn abandon(&mut self) {
        self.results.record(Event::Abandoned);
    }
}

impl Fixture {
    fn item(&self, id: usize, behaviour: Behaviour) -> Item {
        Item { id, behaviour, results: self.results.clone(), on_run: None }
    }

    fn start(&self, id: usize, behaviour: Behaviour) -> u64 {
        self.queue.start(self.item(id, behaviour))
    }
}

/// Runs `program` in every schedule with up to `preemptions`. Unless it `has_thread`, the agent
/// starts no thread, and the program does the agent's work itself.
fn model(preemptions: usize, has_thread: bool, program: fn(&Arc<Fixture>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        let waiter = Waiter::new(NodeTable::for_model(), None);
        if !has_thread {
            waiter.set_threadless();
        }
        let agent = Agent::new(waiter.into());
        let results = Arc::new(Results::default());
        let queue = Queue::new(&agent, ItemExecutor { results: results.clone(), steps_taken: 0 });
        let fixture = Arc::new(Fixture { agent, queue, results });
        program(&fixture);
        fixture.agent.stop();
    });
}

/// Runs `work` on a second thread.
fn beside<T: 'static>(
    fixture: &Arc<Fixture>,
    work: impl FnOnce(&Fixture) -> T + 'static,
) -> loom::thread::JoinHandle<T> {
    let fixture = fixture.clone();
    spawn(move || work(&fixture))
}

#[test]
fn a_queue_with_a_pending_item_is_always_listed() {
    model(4, false, |fixture| {
        fixture.start(0, Behaviour::Large);
        let other = beside(fixture, |fixture| {
            fixture.agent.poll();
            fixture.agent.unlist(|_| true);
        });
        // This item goes straight to the executor if the first has finished, and otherwise to the
        // backlog.
        fixture.start(1, Behaviour::Large);
        other.join().unwrap();
        // Polling reaches only the queues that are listed.
        fixture.agent.poll();
        assert!(fixture.queue.has_succeeded(1));
    });
}

#[test]
fn the_thread_never_sleeps_without_limit_while_an_item_is_pending() {
    model(3, true, |fixture| {
        let (on_run, has_run) = channel();
        // The first item starts the thread. The second finds it running, unlisting or asleep.
        for id in 0..2 {
            let mut item = fixture.item(id, Behaviour::Large);
            item.on_run = Some(on_run.clone());
            fixture.queue.start(item);
            has_run.recv().unwrap();
        }
    });
}

/// Waits for a request without doing any of its work, so that only the request's own loads order
/// this thread after the one that did the work.
fn await_outcome(request: &Request) -> Outcome {
    loop {
        if let Some(outcome) = request.outcome() {
            return outcome;
        }
        loom::thread::yield_now();
    }
}

#[test]
fn a_finished_request_publishes_its_data() {
    model(4, false, |fixture| {
        let request = fixture.queue.request(fixture.start(0, Behaviour::Large));
        let owner = beside(fixture, move |fixture| {
            assert!(await_outcome(&request).is_ok());
            assert_eq!(fixture.results.buffers[0].replace(0), 1);
        });
        fixture.agent.poll();
        owner.join().unwrap();
    });
}

#[test]
fn a_failed_request_publishes_its_error_and_so_does_the_one_behind_it() {
    model(4, false, |fixture| {
        let behaviours = [(0, Behaviour::Failing), (1, Behaviour::Large)];
        let requests = behaviours.map(|(id, how)| fixture.queue.request(fixture.start(id, how)));
        let owner = beside(fixture, move |fixture| {
            for (id, runs) in [(1, 0), (0, 1)] {
                assert!(matches!(*await_outcome(&requests[id]).unwrap_err(), Error::GivenUp));
                assert_eq!(fixture.results.buffers[id].replace(0), runs);
            }
        });
        fixture.agent.poll();
        owner.join().unwrap();
    });
}

#[test]
fn two_threads_finish_each_item_once_and_in_order() {
    fn race(fixture: &Arc<Fixture>, behaviour: Behaviour) {
        let start_and_advance = move |fixture: &Fixture, id| {
            let number = fixture.start(id, behaviour);
            fixture.queue.advance(Effort::Full, number);
            if fixture.queue.has_succeeded(number) {
                assert_eq!(fixture.results.buffers[id].get(), 1);
            }
            number
        };
        let other = beside(fixture, move |fixture| start_and_advance(fixture, 1));
        let numbers = [start_and_advance(fixture, 0), other.join().unwrap()];
        fixture.agent.poll();
        let [first, second] = match numbers {
            [0, 1] => [0, 1],
            [1, 0] => [1, 0],
            _ => panic!("the items have the numbers {numbers:?}"),
        };
        assert_eq!(
            fixture.results.events(),
            [Event::Ran(first), Event::Dropped(first), Event::Ran(second), Event::Dropped(second)]
        );
        assert!(fixture.queue.has_succeeded(1) && !fixture.agent.is_busy());
    }
    model(4, false, |fixture| race(fixture, Behaviour::Small));
    model(4, false, |fixture| race(fixture, Behaviour::Large));
}

#[test]
fn a_cancel_that_races_with_completion_gives_one_outcome() {
    model(4, false, |fixture| {
        let request = fixture.queue.request(fixture.start(0, Behaviour::Large));
        let other = beside(fixture, |fixture| fixture.agent.poll());
        let cancelled = fixture.agent.cancel(false);
        // No step runs after a cancel returns, so the owner may take its buffer back.
        let runs = fixture.results.buffers[0].replace(0);
        let outcome = request.outcome().expect("a cancel leaves nothing pending");
        other.join().unwrap();
        assert_eq!(request.outcome().unwrap().is_ok(), outcome.is_ok());
        let events = fixture.results.events();
        if let Err(error) = outcome {
            assert!(matches!(*error, Error::Cancelled));
            assert_eq!((cancelled, runs), (1, 0));
            assert_eq!(events, [Event::Abandoned, Event::Dropped(0)]);
        } else {
            assert_eq!((cancelled, runs), (0, 1));
            assert_eq!(events, [Event::Ran(0), Event::Dropped(0)]);
        }
    });
}

#[test]
fn a_cancel_that_races_with_a_start_neither_loses_nor_misnumbers_the_item() {
    model(4, false, |fixture| {
        fixture.start(0, Behaviour::Large);
        let other = beside(fixture, |fixture| fixture.queue.cancel());
        let request = fixture.queue.request(fixture.start(1, Behaviour::Large));
        other.join().unwrap();
        fixture.agent.poll();
        let has_succeeded = request.outcome().expect("it has run or been cancelled").is_ok();
        assert_eq!(fixture.results.buffers[1].get(), u64::from(has_succeeded));
        assert!(fixture.results.events().contains(&Event::Dropped(1)));
    });
}
