//! The checker's name for a stream.

/// How the checker identifies one stream, or one context of a window.
#[derive(Clone, Copy)]
pub struct StreamId {
    pub(super) number: u64,
    pub(super) context: u16,
    /// Whether the stream's operations are complete when their calls return.
    pub(super) is_synchronous: bool,
    /// Whether Farside's barriers complete the stream, although the standard does not promise that.
    pub(super) is_shared: bool,
}

impl StreamId {
    /// The id for a PE's accesses to its own memory, which are loads and stores.
    pub const OWN: Self =
        Self { number: u64::MAX, context: 0, is_synchronous: true, is_shared: false };
}
