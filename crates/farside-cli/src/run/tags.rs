//! Prefixes each line of output with the number of its PE.

/// Which launcher's tag format to imitate.
#[derive(Clone, Copy)]
pub enum Style {
    OpenMpi,
    Hydra,
}

/// Tags the lines of one stream.
pub struct Tagger {
    tag: String,
    in_line: bool,
}

impl Tagger {
    pub fn new(style: Style, pe: usize, stream: &str) -> Self {
        let tag = match style {
            Style::OpenMpi => format!("[1,{pe}]<{stream}>:"),
            Style::Hydra => format!("[{pe}] "),
        };
        Self { tag, in_line: false }
    }

    /// The stream's next bytes, with a tag before each line that starts in them.
    pub fn tag(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut tagged = Vec::with_capacity(bytes.len());
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            if !self.in_line {
                tagged.extend(self.tag.bytes());
            }
            tagged.extend(line);
            self.in_line = !line.ends_with(b"\n");
        }
        tagged
    }
}
