//! Queries of the histories of other nodes.
//!
//! A query is a message to the checker's region on the PE that it concerns: the query, the number of times in the
//! thread's clock, those times, and for an access the text of its site. A reply has the answer and then the clock.
//!
//! Invariant: the record of an operation goes ahead of the operation, on the same stream. So a thread that sees the
//! operation's data also finds it in the history.

use super::access::{ByteId, RecordedAccess};
use super::histories::{FoundRaces, Histories, Operation, Query};
use super::history::CONTEXTS;
use super::vector_clock::{Dimensions, join};
use super::windows::Windows;
use crate::memory::regions::RegionId;
use crate::pe::Pe;
use crate::progress::poll_list::without_queues;
use crate::protocol::NetworkStream;
use crate::protocol::stream::StreamLayer;

fn encode(query: &Query, clock: &[u64], site: &str) -> Vec<u8> {
    let len = (clock.len() as u64).to_le_bytes();
    // A longer text would be cut anyway.
    let site = &site[site.ceil_char_boundary(site.len().saturating_sub(1024))..];
    [bytemuck::bytes_of(query), &len, bytemuck::cast_slice(clock), site.as_bytes()].concat()
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word))
}

/// Sends a query, which `pe` runs before any later operation of the stream. A wait here must not run a plan's step, which
/// would enter the checker again.
pub fn tell(stream: &NetworkStream, pe: Pe, query: &Query, clock: &[u64], site: &str) {
    without_queues(|| stream.send_message(pe, RegionId::HISTORY, &encode(query, clock, site)));
    stream.fence();
}

/// Waits until the PEs have run the queries that were sent on this stream.
pub fn confirm(stream: &NetworkStream, chosen: &dyn Fn(Pe) -> bool) {
    without_queues(|| stream.complete(chosen));
}

/// Has `pe` run a query, and returns its answer.
pub fn ask(
    stream: &NetworkStream,
    pe: Pe,
    query: &Query,
    (clock, dimensions): (&mut Vec<u64>, Dimensions),
) -> bool {
    let mut message = encode(query, clock, "");
    let acquires =
        matches!(query.operation, Operation::Saw | Operation::Fetched | Operation::Acquire);
    if acquires {
        message.resize(message.len().max(16 + 8 * dimensions.threads()), 0);
    }
    without_queues(|| stream.exchange_message(pe, RegionId::HISTORY, &mut message));
    let mut reply = words(&message);
    let (answer, len) = (reply.next() == Some(1), reply.next().unwrap_or(0));
    if acquires {
        join(clock, &reply.take(len as usize).collect::<Vec<_>>());
    }
    answer
}

/// Runs the query in `message` on this PE's history, and writes the reply over it. Returns `None` if it is malformed.
pub fn serve(
    histories: &Histories,
    (windows, found): (&Windows, &FoundRaces),
    message: &mut [u8],
) -> Option<()> {
    let (query, rest) = message.split_at_checked(size_of::<Query>())?;
    let mut query: Query = bytemuck::checked::try_pod_read_unaligned(query).ok()?;
    let (len, rest) = rest.split_first_chunk()?;
    let (clock, site) =
        rest.split_at_checked((u64::from_le_bytes(*len) as usize).checked_mul(8)?)?;
    let mut clock: Vec<_> = words(clock).collect();
    let RecordedAccess { start, end, origin, peer, context, thread, .. } = query.access;
    let is_valid = usize::from(origin.max(peer)) < histories.dimensions.pes
        && usize::from(context) < CONTEXTS
        && (usize::from(thread) + 1..=histories.dimensions.threads()).contains(&clock.len())
        && start <= end;
    is_valid.then_some(())?;
    if query.window != 0 {
        let ByteId(base) =
            ByteId::at(windows.start_of(query.window, histories.locality.me()).unwrap_or(0));
        (query.access.start, query.access.end) = (start + base, end + base);
    }
    if query.operation == Operation::Record {
        query.access.site = histories.sites.index_of(&String::from_utf8_lossy(site));
    }
    let mut races = Vec::new();
    let answer = histories.run(histories.locality.me(), &query, &mut clock, &mut races);
    if !races.is_empty() {
        found.add(races);
    }
    let reply = [answer.into(), clock.len() as u64].into_iter().chain(clock);
    for (bytes, word) in message.as_chunks_mut().0.iter_mut().zip(reply) {
        *bytes = u64::to_le_bytes(word);
    }
    Some(())
}
