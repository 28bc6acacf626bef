//! Checking the transfers of windows.

use super::Checker;
use super::access::{
    ATOMIC, AtomicType, ByteId, FETCHES, RecordedAccess, SYNCHRONOUS, WINDOW, WRITES,
};
use super::operations::BufferAccess;
use super::pending_buffers::PendingBuffer;
use super::stream_id::StreamId;
use crate::kernel::accumulate::{AccumulateOp, Class, Function, Opcode};
use crate::kernel::bytes::Read;
use crate::kernel::layout::{Buffer, Layout};
use crate::pe::Pe;
use crate::protocol::NetworkStream;

/// How many blocks are recorded of a buffer that has gaps.
const MAX_BLOCKS: usize = 64;

/// A valid transfer.
pub struct CheckedTransfer<'a> {
    pub context: StreamId,
    /// The stream that carries it to another node.
    pub network: Option<&'a NetworkStream>,
    pub pe: Pe,
    /// The window's id if `target` counts from the window's start, or 0 if it has the addresses of the target's process.
    pub window: u64,
    pub target: Layout,
    pub opcode: Opcode,
    /// The bytes of the target that it writes, and that it fetches.
    pub lens: (usize, usize),
    pub source: Option<Buffer<'static, Read>>,
    pub result: Option<Buffer<'static, Read>>,
    /// The counter that notifies the target.
    pub counter: Option<ByteId>,
}

/// The first blocks of the first `len` bytes of `layout`.
fn blocks(layout: &Layout, len: usize) -> Vec<(isize, usize)> {
    let (mut cursor, mut left, mut blocks) = (layout.cursor(), len, Vec::new());
    while left > 0 && blocks.len() < MAX_BLOCKS {
        let run = cursor.take(left);
        left -= run.size();
        blocks.extend(run.blocks().take(MAX_BLOCKS - blocks.len()));
    }
    blocks
}

fn atomic_type(AccumulateOp { element, .. }: AccumulateOp) -> AtomicType {
    let class = match element.class {
        Class::Opaque => AtomicType::ANY,
        Class::Signed | Class::Unsigned => AtomicType::INTEGER,
        Class::Float => AtomicType::FLOAT,
        other => other as u8,
    };
    AtomicType { size: element.size, class }
}

impl CheckedTransfer<'_> {
    fn byte(&self, start: isize) -> ByteId {
        if self.window == 0 { ByteId::at(start as usize) } else { ByteId(start as u64) }
    }

    fn len(&self) -> usize {
        self.lens.0.max(self.lens.1)
    }
}

impl Checker {
    /// Checks a transfer that is about to start.
    pub fn before_transfer(&self, transfer: &CheckedTransfer) -> BufferAccess {
        let CheckedTransfer { context, network, pe, window, lens: (written, fetched), .. } =
            *transfer;
        let (kind, atomic_type) = match transfer.opcode {
            Opcode::Accumulate(operator) => {
                let writes = if operator.function == Function::Keep { 0 } else { WRITES };
                (ATOMIC | writes, atomic_type(operator))
            }
            _ => (if written > 0 { WRITES } else { 0 }, AtomicType::default()),
        };
        let kind = kind | if fetched > 0 { FETCHES } else { 0 };
        let (targets, mut source_access) = (blocks(&transfer.target, transfer.len()), None);
        self.with_races(|races| {
            let mut operation = races.next_operation(context.context);
            operation.kind |= WINDOW;
            let buffers = [
                (&transfer.source, transfer.opcode.operand(written), 0),
                (&transfer.result, fetched, WRITES),
            ];
            for (buffer, len, kind) in buffers {
                let Some(Buffer { memory, layout }) = buffer else { continue };
                // A compare-and-swap's operand is the library's copy. Some programs pass one buffer as both the operand and the result.
                let is_copied = kind == 0 && transfer.result.is_some();
                let kind = if is_copied { SYNCHRONOUS } else { kind };
                for (start, len) in blocks(layout, len) {
                    let (bytes, target) = (memory.part(start, len), (pe, ByteId(0)));
                    let access = self.record_buffer(races, (operation, kind), bytes, target);
                    source_access = source_access.or(access.filter(|_| kind == 0));
                }
            }
            for (start, len) in targets {
                let ByteId(start) = transfer.byte(start);
                let (end, kind) = (start + len as u64, operation.kind | kind);
                let access = RecordedAccess { start, end, kind, atomic_type, ..operation };
                races.record((pe, window), access, transfer.counter, network);
            }
        });
        BufferAccess(source_access)
    }

    /// Notes that a transfer has started. If it `has_fetched`, its result is in place. Its buffers must stay valid until its
    /// context's next flush.
    pub fn after_transfer(
        &self,
        transfer: CheckedTransfer,
        access: BufferAccess,
        has_fetched: bool,
    ) {
        let CheckedTransfer { context, pe, window, .. } = transfer;
        if let (Opcode::Accumulate(_), true) = (transfer.opcode, transfer.lens.1 > 0) {
            let hull = transfer.target.hull();
            let (start, len) = (transfer.byte(hull.start), hull.len().min(transfer.len()));
            self.with_races(|races| races.saw((pe, window), start, len));
        }
        // A program need not flush a notified transfer before it frees the window.
        let is_flushed = transfer.counter.is_none();
        let result = transfer.result.filter(|_| has_fetched);
        for (buffer, is_source) in [(transfer.source, true), (result, false)] {
            if let Some(buffer) = buffer.filter(|_| is_flushed) {
                let cure = "a flush, which may be local,";
                let pending = PendingBuffer::new(buffer, is_source, access.0, cure);
                self.verify_buffers(|buffers| buffers.add(context, pe, pending), |_| {});
            }
        }
    }

    /// Notes that the current call is about to add to a word that `pe` waits for, on the stream `network`.
    pub fn before_signal(&self, (pe, word): (Pe, ByteId), network: Option<&NetworkStream>) {
        self.with_races(|races| {
            let mut operation = races.next_operation(0);
            operation.kind |= WINDOW | SYNCHRONOUS;
            races.record((pe, 0), operation, Some(word), network);
        });
    }
}
