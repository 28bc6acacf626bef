//! Mailboxes: items that are sent to any rank of a team, travel in batches, and go to a handler there.
//!
//! Invariant: a call that waits serves every mailbox of its thread meanwhile, and a handler never waits. So a batch that has
//! arrived for a handler is always consumed, as long as its rank is in some mailbox call.
//!
//! This file has the calls that may wait. The others are listed from the bottom up.

mod grid;

mod outbox;

mod rings;

mod state;

pub use outbox::{BATCH_ALIGN, Cursor};
pub use state::{Handler, Mailbox};

use crate::error::{Error, Result};
use crate::kernel::bytes::Bytes;
use crate::kernel::reduce::{Elementwise, ReduceKind};
use crate::progress::described::described;
use crate::progress::subject::Namer;
use crate::progress::waiter::{Awaited, Wait};
use crate::team::call::{CollectiveCall, Value};
use crate::team::tag::{Kind, Tag};
use crate::team::{Team, widen};
use crate::window::{Members, WindowRegistry};
use grid::Grid;
use rings::Rings;
use state::{ENVELOPE, is_handling};
use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::Arc;

/// The longest item that a front end may ask for. It leaves room for a length in front of the program's item.
const MAX_ITEM: usize = crate::limits::MAX_MAILBOX_ITEM + BATCH_ALIGN;
/// The bytes in a batch: at least, at most on one node, and at most between nodes, where each batch costs more.
const BATCH_LENS: [usize; 3] = [4 << 10, 32 << 10, 256 << 10];
/// Within those limits, a rank's open batches have this many bytes in all, so that they stay in its cache.
const OPEN_BATCHES: usize = 1 << 20;

thread_local! {
    /// The mailboxes that this thread serves. It has no destructor, since exit handlers may use a mailbox.
    static OPEN: ManuallyDrop<RefCell<Vec<Rc<Mailbox>>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// The thread's mailboxes. A handler may close one, so the list is not borrowed between two of them.
fn open_mailboxes() -> impl Iterator<Item = Rc<Mailbox>> {
    (0..).map_while(|index| OPEN.with(|open| open.borrow().get(index).cloned()))
}

fn of_team(team: &Team) -> impl Iterator<Item = Rc<Mailbox>> {
    open_mailboxes().filter(|mailbox| mailbox.team == team.name())
}

/// Calls `step` on each mailbox of the thread, and returns whether any call has returned true.
fn step_all(step: fn(&Mailbox) -> Result<bool>) -> Result<bool> {
    open_mailboxes().try_fold(false, |has_moved, mailbox| Ok(step(&mailbox)? || has_moved))
}

fn refuse_in_handler() -> Result<()> {
    if is_handling() { Err(Error::InHandler) } else { Ok(()) }
}

/// A call that waits, for the report of a hang.
#[derive(Clone, Copy)]
struct Waiting<'a> {
    routine: &'static str,
    team: &'a Team,
    /// Describes the rank whose credit it needs. Without one, the call is collective, and also sends the batches that are not full.
    creditor: Option<&'a dyn Fn() -> String>,
}

impl Waiting<'_> {
    /// Serves the thread's mailboxes until `is_done`.
    fn serve_until(self, is_done: impl Fn() -> bool) -> Result<()> {
        let activity = || open_mailboxes().map(|mailbox| mailbox.rings.activity()).sum::<u64>();
        let waiter = &*self.team.agent().waiter;
        let subject =
            move |_: Namer| (self.routine, self.creditor.map(|f| f()).unwrap_or_default());
        while !is_done() {
            let before = activity();
            if step_all(Mailbox::serve)? || self.creditor.is_none() && step_all(Mailbox::flush)? {
                waiter.poll_own_work();
            } else {
                let has_news = || is_done() || activity() != before;
                described(waiter, subject).until(Awaited::Anyone, has_news)?;
            }
        }
        Ok(())
    }

    /// Sums the members' `counts`. Once this returns, no member is in a send that waits for credit.
    fn sum(self, mut counts: [u64; 2]) -> Result<[u64; 2]> {
        let value = Arc::<Value>::default();
        let buffer = value.bytes(size_of_val(&counts));
        buffer.copy_from(Bytes::of(&counts));
        // SAFETY: any bytes make words, and the buffers go only into the call.
        let call = unsafe {
            let add = Box::new(Elementwise::new(u64::wrapping_add));
            CollectiveCall::by_value(&value, buffer.len(), |dest, source| {
                CollectiveCall::reduce(dest, source, add, ReduceKind::All)
            })
        };
        if let Some(request) = self.team.start(call) {
            self.serve_until(|| request.outcome().is_some())?;
            request.wait().map_err(Error::Background)?;
        }
        Bytes::of_mut(&mut counts).copy_from(buffer);
        Ok(counts)
    }
}

/// Returns once the items of all the team's mailboxes have been handled everywhere. The call is collective.
///
/// The members sum the batches that they have closed and consumed. If the sums are equal, and no member's counts have changed since
/// it gave them, nothing is left. That second question is a barrier, so no handler gets an item that was sent after the call.
pub fn drain(routine: &'static str, team: &Team) -> Result<()> {
    refuse_in_handler()?;
    let waiting = Waiting { routine, team, creditor: None };
    let counts = || {
        of_team(team).fold([0; 2], |[closed, consumed], mailbox| {
            [closed + mailbox.closed.get(), consumed + mailbox.consumed.get()]
        })
    };
    loop {
        waiting.serve_until(|| of_team(team).all(|mailbox| mailbox.is_flushed()))?;
        let mine = counts();
        let [closed, consumed] = waiting.sum(mine)?;
        let has_changed = usize::from(counts() != mine);
        if closed == consumed && team.extremes(Tag::new(Kind::Barrier, 1), has_changed)? == [0, 0] {
            return Ok(());
        }
    }
}

impl Mailbox {
    /// Creates a mailbox for items of up to `item_len` bytes. The call is collective, and fails on all members or on none.
    pub fn create(
        routine: &'static str,
        (registry, team): (&'static WindowRegistry, &Team),
        item_len: Result<usize>,
        handler: Handler<'static>,
    ) -> Result<Rc<Self>> {
        refuse_in_handler()?;
        // What follows does not serve the other mailboxes.
        Waiting { routine, team, creditor: None }.sum([0; 2])?;
        let members = Members::of_team(team);
        let mine = [*item_len.as_ref().unwrap_or(&0), members.on_node.len()].map(|n| n as u64);
        let fold = |a: [u64; 4], b: [u64; 4]| {
            bytemuck::cast([0, 2].map(|at| widen([a[at], a[at + 1]], [b[at], b[at + 1]])))
        };
        let figures = [mine[0], mine[0], mine[1], mine[1]];
        let [least, most, smallest_node, largest_node] =
            team.combine(Tag::new(Kind::Heap, 5), figures, fold)?.map(|n| n as usize);
        let item_len = item_len?;
        assert!((1..=MAX_ITEM).contains(&item_len), "the front end has checked it");
        if least != most {
            return Err(Error::UnequalMailboxes { least, most });
        }
        let node_size = if smallest_node == largest_node { largest_node } else { 1 };
        let grid = Grid::new(members.size, node_size, members.rank);
        let most = BATCH_LENS[1 + usize::from(team.spans_nodes())];
        let batch_len = (OPEN_BATCHES / grid.links()).clamp(BATCH_LENS[0], most);
        // A front end may pad an item.
        let longest = BATCH_ALIGN + ENVELOPE + item_len.next_multiple_of(BATCH_ALIGN);
        let batch_len = batch_len.max(longest).next_multiple_of(BATCH_ALIGN);
        let rings = Rings::create(registry, members, grid, batch_len)?;
        let mailbox = Rc::new(Self::new(registry.engine, team.name(), (grid, rings), handler));
        OPEN.with(|open| open.borrow_mut().push(mailbox.clone()));
        Ok(mailbox)
    }

    /// Whether the calling thread has created the mailbox, and has not closed it.
    pub fn is_served_here(&self) -> bool {
        open_mailboxes().any(|mailbox| std::ptr::eq(&*mailbox, self))
    }

    /// Sends the batch that is being filled for `rank`, and starts another. Outside a handler, this runs handlers, and waits until that batch has left.
    pub fn make_room(&self, routine: &'static str, rank: usize) -> Result<()> {
        /// Serving looks at every link, so a large team does it only once for this many links' worth of batches.
        const LINKS_PER_BATCH: usize = 64;
        self.is_served_here().then_some(()).ok_or(Error::ForeignMailbox)?;
        let (link, _) = self.grid.route(rank);
        self.close_batch(link)?;
        if !is_handling() {
            let period = self.grid.links().div_ceil(LINKS_PER_BATCH);
            if self.closed.get().is_multiple_of(period as u64) {
                self.engine.waiter().poll_own_work();
                step_all(Mailbox::serve)?;
            }
            let creditor = || {
                let rank = self.grid.peer(link).0;
                format!(
                    " for rank {rank} of the team to take items, which it does only in a mailbox's calls"
                )
            };
            Waiting { routine, team: &self.engine.world, creditor: Some(&creditor) }
                .serve_until(|| !self.has_backlog(link))?;
        }
        self.open_batch(link);
        Ok(())
    }

    /// Stops serving the mailbox, and returns its handler. The call is local. Its own handler must not be running.
    pub fn close(&self) -> Option<Handler<'static>> {
        OPEN.with(|open| open.borrow_mut().retain(|mailbox| !std::ptr::eq(&**mailbox, self)));
        self.handler.take()
    }

    /// Closes the mailbox and frees its memory, right after a [`drain`]. The call is collective.
    pub fn free(&self) -> Result<()> {
        drop(self.close());
        self.rings.free()
    }
}
