//! One rank of a window, as this PE reaches it.

use super::access::{DirectAccess, Mapped};
use super::attachments::{Attachments, Extent};
use super::control::{Change, Control, Word};
use super::exposure::{REQUEST, Request, own};
use super::refusals::{refusal, ticket};
use super::registry::WindowRegistry;
use super::request_slot::RequestSlot;
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::pool::PoolOffset;
use crate::os::cross_memory::CrossMemory;
use crate::pe::Pe;
use crate::protocol::Line;
use crate::protocol::stream::Returns;
use crate::sync::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The regions of a rank on another node that are remembered.
const REMEMBERED: usize = 1 << 18;

/// What a rank of this node has.
pub struct OnNode {
    pub control: Control,
    pub request_slot: PoolOffset,
    /// `None` if the system keeps this process out of that one.
    pub process: Option<CrossMemory>,
}

pub struct Target {
    /// Its memory, if a transfer is no more than a copy there. Otherwise it is empty.
    pub direct: Bytes<'static, Write>,
    /// The bytes in one step of a displacement.
    pub unit: usize,
    pub on_node: Option<OnNode>,
    pub pe: Pe,
    /// The window's number there.
    pub number: u64,
    /// It is empty in a dynamic window.
    pub memory: Extent,
    /// The lengths of regions that it has had attached. It checks each transfer again.
    pub known: Mutex<BTreeMap<usize, usize>>,
}

/// What this PE's requests go out with.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub registry: &'static WindowRegistry,
    pub line: Option<&'a Line>,
    /// The number of their context, or 0.
    pub context: u64,
}

impl Target {
    /// How this process reaches some of its memory, if it does.
    #[inline]
    pub fn reach(
        &self,
        registry: &WindowRegistry,
        extent: Extent,
    ) -> Result<Option<DirectAccess<'static>>> {
        Ok(match &self.on_node {
            // SAFETY: a transfer names only memory that is in the window until the transfer is complete.
            _ if self.pe == registry.engine.me() => {
                Some(DirectAccess::Mapped(unsafe { own(extent) }))
            }
            Some(_) if extent.place != PoolOffset::PRIVATE => Some(DirectAccess::Mapped(Mapped(
                registry.pool.view(extent.place, extent.len)?,
                extent.address as isize,
            ))),
            on_node => {
                on_node.as_ref().and_then(|on_node| on_node.process).map(DirectAccess::CrossMemory)
            }
        })
    }

    /// Has its PE serve a request.
    ///
    /// # Safety
    /// If it `returns` once started, `answer` lasts until the line's answers from that PE have come.
    pub unsafe fn ask(
        &self,
        origin: Origin,
        request: Request,
        answer: Option<Bytes<Write>>,
        returns: Returns,
    ) -> Result<()> {
        let ((head, data), waiter) = (
            request.encode(self.number, ticket(origin.context, self.pe)),
            origin.registry.engine.waiter(),
        );
        let Some(on_node) = &self.on_node else {
            // SAFETY: the caller's promise.
            unsafe {
                origin.line.expect("the job has a network").call(
                    self.pe,
                    (&head, data),
                    answer,
                    returns,
                )
            };
            return Ok(());
        };
        let request_slot =
            RequestSlot(origin.registry.pool.view(on_node.request_slot, RequestSlot::LEN)?);
        let is_done = request_slot.ask(
            waiter,
            || waiter.node_table().wake_agent_of(self.pe),
            (&head, data),
            answer,
        )?;
        is_done.then_some(()).ok_or_else(refusal)
    }

    /// Offers its PE a transfer of `len` bytes in so many `blocks`, if that is likely to beat the kernel, which
    /// pins each block by itself. Returns whether it has been done.
    pub fn offer(
        &self,
        origin: Origin,
        request: Request,
        (len, blocks): (usize, usize),
        answer: Option<Bytes<Write>>,
    ) -> bool {
        /// About what the kernel takes for a call and for a block, and what waking a thread does.
        const CALL: Duration = Duration::from_nanos(1000);
        const BLOCK: Duration = Duration::from_nanos(300);
        const WAKE: Duration = Duration::from_micros(30);
        /// The request slot copies three times.
        const BLOCK_BYTES: usize = 1024;
        let request_slot = self.on_node.as_ref().and_then(|on_node| {
            origin.registry.pool.view(on_node.request_slot, RequestSlot::LEN).ok()
        });
        let Some(request_slot) =
            request_slot.map(RequestSlot).filter(|_| len <= REQUEST.0.min(blocks * BLOCK_BYTES))
        else {
            return false;
        };
        let patience = CALL + BLOCK * blocks as u32;
        (patience > WAKE || request_slot.attendants().load(Relaxed) > 0) && {
            let (head, data) = request.encode(self.number, ticket(origin.context, self.pe));
            let ring = || {
                if patience > WAKE {
                    origin.registry.engine.waiter().node_table().wake_agent_of(self.pe)
                }
            };
            request_slot.offer(patience, ring, (&head, data), answer)
        }
    }

    #[inline(never)]
    fn query<const N: usize>(&self, origin: Origin, request: Request) -> Result<[u64; N]> {
        let mut answer = [0; N];
        // SAFETY: it returns when done.
        unsafe {
            self.ask(origin, request, (N > 0).then(|| Bytes::of_mut(&mut answer)), Returns::Done)
        }
        .map(|()| answer)
    }

    /// Adds to a word of its control block, and returns what that held.
    #[inline(always)]
    pub fn fetch_add(&self, origin: Origin, word: Word, value: u64) -> Result<u64> {
        match &self.on_node {
            Some(on_node) => Ok(on_node.control.change(word, Change::Add(value))),
            None => self.query(origin, Request::Change(word, Change::Add(value))).map(|[old]| old),
        }
    }

    /// Changes such a word, after the earlier transfers to it. It waits for nothing.
    #[inline(always)]
    pub fn signal(&self, origin: Origin, word: Word, change: Change) -> Result<()> {
        match (&self.on_node, origin.line) {
            (Some(on_node), _) => _ = on_node.control.change(word, change),
            (None, line) => {
                self.query::<0>(origin, Request::Change(word, change))?;
                line.into_iter().for_each(Line::flush);
            }
        }
        Ok(())
    }

    /// The attached region that holds the byte at `address`. Unless it must be `fresh`, it may be one
    /// that was attached earlier.
    #[inline]
    pub fn find(&self, origin: Origin, address: usize, fresh: bool) -> Result<Option<Extent>> {
        match &self.on_node {
            Some(on_node) => Ok(Attachments(on_node.control, &origin.registry.pool).find(address)),
            None => self.find_far(origin, address, fresh),
        }
    }

    fn find_far(&self, origin: Origin, address: usize, fresh: bool) -> Result<Option<Extent>> {
        let extent = |(&address, &len)| Extent { address, len, place: PoolOffset::PRIVATE };
        let known = lock(&self.known).range(..=address).next_back().map(extent);
        if let Some(region) = known.filter(|region| address < region.end() && !fresh) {
            return Ok(Some(region));
        }
        let [start, len] = self.query(origin, Request::Find(address))?.map(|word| word as usize);
        let (mut known, end) = (lock(&self.known), (start + len).max(address + 1));
        if known.len() >= REMEMBERED {
            known.clear();
        }
        let lowest = if len == 0 { address } else { start };
        while let Some((&old, _)) =
            known.range(..end).next_back().filter(|&(old, len)| old + len > lowest)
        {
            known.remove(&old);
        }
        known.extend((len > 0).then_some((start, len)));
        Ok((len > 0).then_some(Extent { address: start, len, place: PoolOffset::PRIVATE }))
    }
}
