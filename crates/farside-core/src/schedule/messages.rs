//! Moving data between members over the network, as two-sided messages.
//!
//! Short data travels in the message. For long data in symmetric memory the message is empty, and says that the data is
//! ready. The receiver then gets the data by RMA, and acknowledges that. Long data in the workspace is copied like short
//! data, since no peer can address it.

use super::builder::Builder;
use super::cost::EAGER_LIMIT;
use super::step::{BufferOffset, Channel, ScheduleStep};

const NOTHING: BufferOffset = BufferOffset::Work(0);

fn is_fetched(data: BufferOffset, len: usize) -> bool {
    len > EAGER_LIMIT && matches!(data, BufferOffset::Source(..) | BufferOffset::Dest(..))
}

impl Builder<'_> {
    /// Sends `len` bytes of this member's. They must not change until the receiver has them, which is
    /// certain after [`Self::await_acks`], or after a message that the receiver has sent since.
    pub fn send(&mut self, to: usize, data: BufferOffset, len: usize) {
        let is_fetched = is_fetched(data, len);
        let (data, len) = if is_fetched { (NOTHING, 0) } else { (data, len) };
        self.push(ScheduleStep::Send { to, channel: Channel::Data, data, len });
        self.acks_awaited.extend(is_fetched.then_some(to));
    }

    /// Receives the next data that `from` sends, which is at `theirs` there. It has arrived after [`Self::acknowledge`].
    pub fn receive(&mut self, from: usize, data: BufferOffset, theirs: BufferOffset, len: usize) {
        if is_fetched(theirs, len) {
            self.push(ScheduleStep::Receive {
                from,
                channel: Channel::Data,
                data: NOTHING,
                len: 0,
            });
            self.copy(data, theirs.on(from), len);
            self.acks_owed.push(from);
        } else {
            self.push(ScheduleStep::Receive { from, channel: Channel::Data, data, len });
        }
    }

    /// Completes the receives so far, and tells the senders of fetched data that their buffers are free.
    pub fn acknowledge(&mut self) {
        for to in std::mem::take(&mut self.acks_owed) {
            self.push(ScheduleStep::Send { to, channel: Channel::Ack, data: NOTHING, len: 0 });
        }
    }

    /// Waits until no peer is still fetching what this member has sent.
    pub fn await_acks(&mut self) {
        for from in std::mem::take(&mut self.acks_awaited) {
            self.push(ScheduleStep::Receive { from, channel: Channel::Ack, data: NOTHING, len: 0 });
        }
    }
}
