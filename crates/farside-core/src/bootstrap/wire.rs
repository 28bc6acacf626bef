//! PMI-1's wire format, for the client and the server. Each message is one line of `key=value`
//! words.

/// The prefix of the name of a job's key-value store under `oshrun`. `oshrun` also listens on an
/// abstract Unix socket with the store's full name, where a PE that has lost its socket can send
/// `cmd=reconnect rank=PE`.
pub const STORE_PREFIX: &str = "farside_";

/// The longest line that either end accepts.
pub const MAX_LINE: usize = 4096;

/// One message, which is one line.
#[derive(Clone, Copy)]
pub struct PmiMessage<'a>(pub &'a str);

impl<'a> PmiMessage<'a> {
    /// The value of the first word with this key.
    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.0.split_ascii_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_key_matches_whole_and_its_value_may_hold_equals_signs() {
        let message = super::PmiMessage("cmd=put  keys=no key=a value=b=c\n");
        assert_eq!(message.get("key"), Some("a"));
        assert_eq!(message.get("value"), Some("b=c"));
        assert_eq!(message.get("rc"), None);
    }
}
