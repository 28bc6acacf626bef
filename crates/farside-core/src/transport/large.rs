//! Large puts on a node, which a target that is waiting helps to copy.
//!
//! The origin offers the target a share of the copy and starts at once, so a target that is busy costs
//! nothing. What the target copies lands in its own cache, where it will soon be read.

use crate::kernel::bytes::{Bytes, Read, Write};
use crate::memory::{Memory, Offset};
use crate::pe::Pe;
use crate::progress::poll_list::{Pollable, Sources};
use crate::progress::waiter::Waiter;
use crate::sync::atomic::{Ordering, fence};
use crate::sync::shared_copy::CopyDescription;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// Shorter puts are over before a waiter notices them.
pub const LEAST: usize = 128 << 10;
/// The unit of work. A helping thread sees the end of its own wait after one such copy at the latest.
const PIECE: usize = 32 << 10;
/// Old programs wait for the last element of a put, so the origin writes this many bytes after the rest.
const TAIL: usize = 64;

/// A put's fast path has only addresses, so it finds the process's engine here.
static COPIER: OnceLock<Arc<Copier>> = OnceLock::new();

struct Copier {
    memory: Arc<Memory>,
    waiter: Arc<Waiter>,
}

/// From now on, this process's large puts ask their targets for help, and its waiting threads give it.
pub fn enable(memory: Arc<Memory>, waiter: Arc<Waiter>) {
    let copier = COPIER.get_or_init(|| Arc::new(Copier { memory, waiter }));
    copier.waiter.register(Sources::SHARED_COPY, copier.clone());
}

/// Copies a put of [`LEAST`] bytes or more.
#[inline(never)]
pub fn copy(dest: Bytes<Write>, source: Bytes<Read>) {
    let body = source.len() - TAIL;
    let shared =
        COPIER.get().and_then(|copier| copier.share(dest.part(0, body), source.part(0, body)));
    let done = if shared.is_some() { body } else { 0 };
    // Arm could otherwise show the tail first. Pairs with the acquiring load of a wait.
    fence(Ordering::Release);
    let rest = source.len() - done;
    dest.part(done, rest).copy_from(source.part(done, rest));
}

fn copy_piece(dest: Bytes<Write>, source: Bytes<Read>, piece: u32) {
    let start = piece as usize * PIECE;
    dest.copy_piece_from(source, start..source.len().min(start + PIECE));
}

impl Copier {
    /// Copies, unless no other PE could help. The target can read only a source that is symmetric.
    fn share(&self, dest: Bytes<Write>, source: Bytes<Read>) -> Option<()> {
        /// If the target takes longer than this over a piece, it has lost its CPU or has ended.
        const PROMPT: Duration = Duration::from_micros(200);
        let (Self { memory, waiter }, len) = (self, source.len());
        let (node_table, (origin, from)) =
            (waiter.node_table(), memory.locate(source.start().addr(), len)?);
        let (target, to) = memory.locate(dest.start().addr(), len)?;
        if origin != node_table.me() || target == origin || memory.at(from, len).is_none() {
            return None;
        }
        let mut since = None;
        let is_helper_there = || {
            since.get_or_insert_with(Instant::now).elapsed() < PROMPT || {
                std::thread::sleep(PROMPT);
                !node_table.is_gone(target)
            }
        };
        let description = [to.0, from.0, len as u64, origin.0 as u64];
        let work = |piece| copy_piece(dest, source, piece);
        let pieces = len.div_ceil(PIECE).try_into().ok()?;
        node_table.shared_copy(target).run(description, pieces, work, is_helper_there).then_some(())
    }

    /// Copies one piece of a peer's put. Returns `None` if this PE's heap has not yet grown that far.
    fn help(&self, [to, from, len, origin]: CopyDescription, piece: u32) -> Option<()> {
        let (len, origin) = (len as usize, Pe(origin as usize));
        let (dest, _) = self.memory.at(Offset(to), len).zip(self.memory.at(Offset(from), len))?;
        copy_piece(dest, self.memory.span_at(Offset(from), len).readable().on(origin), piece);
        Some(())
    }
}

impl Pollable for Copier {
    fn poll(&self) -> bool {
        let node_table = self.waiter.node_table();
        let shared_copy = node_table.shared_copy(node_table.me());
        shared_copy.is_open()
            && shared_copy.help(|description, piece| self.help(description, piece))
    }
}
