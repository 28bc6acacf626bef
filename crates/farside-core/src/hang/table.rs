//! The status table: the part of a node's shared memory in which its PEs are asked where they are, and answer.
//!
//! It has no lock, since a PE that is stopped or dead must not hold anyone up. A reader that meets a text which
//! is being rewritten gets a garbled line at worst.

use crate::error::{Result, cannot};
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, Atomics, Mapping, SharedArray};
use crate::os::procfs::Stat;
use crate::pe::Locality;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::*};

/// The table's first word, by which another process finds it. A new layout needs a new number.
const MAGIC: u64 = u64::from_le_bytes(*b"farside1");

/// The first entry is the table's head, and each further one belongs to a PE.
#[repr(C, align(4096))]
pub struct Entry {
    magic: AtomicU64,
    /// In the head: a number that tells the job from others, the job's PEs, and the node's.
    pub job: AtomicU64,
    pub job_size: AtomicU32,
    node_size: AtomicU32,
    /// In the head: how often the PEs have been asked. In a PE's entry: the question that its text answers.
    pub question: AtomicU32,
    /// In the head: how often the node has been asked to survey the whole job, how many of those surveys a PE has begun, and how
    /// many it has finished. The head's text is the latest report.
    pub surveys: [AtomicU32; 3],
    pub pe: AtomicU32,
    /// The PE's process, and when that started.
    pub process: AtomicU32,
    pub started: AtomicU64,
    /// 1 once the PE's program has exited.
    pub has_exited: AtomicU32,
    /// The PE's threads that are working on an answer.
    pub answering: AtomicU32,
    len: AtomicU32,
    text: [AtomicU8; 4000],
}

// SAFETY: every field is made of atomic integers.
unsafe impl Atomics for Entry {}

impl Entry {
    pub fn text(&self) -> String {
        let bytes = self.text.iter().take(self.len.load(Acquire) as usize);
        String::from_utf8_lossy(&bytes.map(|byte| byte.load(Relaxed)).collect::<Vec<_>>()).into()
    }

    /// Replaces the text by as much of `text` as fits.
    pub fn set_text(&self, text: &str) {
        self.text.iter().zip(text.bytes()).for_each(|(place, byte)| place.store(byte, Relaxed));
        self.len.store(text.len().min(self.text.len()) as u32, Release); // Pairs with the load in `text`.
    }
}

pub struct StatusTable(SharedArray<Entry>);

impl StatusTable {
    /// Maps the table, and fills in this PE's entry.
    pub fn join(file: &SharedFile, locality: Locality, job: Option<u64>) -> Result<Self> {
        let (pes, me) = (locality.node().size(), std::process::id());
        let section = file.map_section((1 + pes) * size_of::<Entry>(), Alignment::ANY);
        let table = Self(section.map_err(cannot("map the node's shared memory"))?.0.into());
        let (head, own) = (table.head(), &table.0[1 + locality.index()]);
        own.pe.store(locality.me().0 as u32, Relaxed);
        own.started.store(Stat::of(me).map_or(0, |stat| stat.started), Relaxed);
        own.process.store(me, Relaxed);
        if locality.index() == 0 {
            head.job.store(job.unwrap_or_else(|| fastrand::u64(..)), Relaxed);
            head.job_size.store(locality.world().size() as u32, Relaxed);
            head.node_size.store(pes as u32, Relaxed);
            head.magic.store(MAGIC, Release);
        }
        Ok(table)
    }

    /// The tables of another process of this user. It has none unless it is a PE.
    pub fn of_process(process: u32) -> Vec<Self> {
        const NAME: &str = "/memfd:farside (deleted)";
        let maps = std::fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        let sections: Vec<_> = maps.lines().filter(|line| line.ends_with(NAME)).collect();
        let descriptors = std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten();
        let paths = descriptors.flatten().map(|entry| entry.path());
        let open = |path: std::path::PathBuf| {
            path.read_link().ok().filter(|target| target.as_os_str() == NAME)?;
            let file = File::options().read(true).write(true).open(path).ok()?;
            let inode = file.metadata().ok()?.ino().to_string();
            sections.iter().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                [_, "rw-s", offset, _, its_inode, ..] if its_inode == inode => {
                    Self::at(&file, u64::from_str_radix(offset, 16).ok()?)
                }
                _ => None,
            })
        };
        paths.take_while(|_| !sections.is_empty()).filter_map(open).collect()
    }

    fn at(file: &File, offset: u64) -> Option<Self> {
        let mut words = [0u32; 6];
        file.read_exact_at(bytemuck::bytes_of_mut(&mut words), offset).ok()?;
        let [low, high, .., pes] = words;
        let len = (1 + pes as usize) * size_of::<Entry>();
        let is_table = u64::from(high) << 32 | u64::from(low) == MAGIC
            && offset + len as u64 <= file.metadata().ok()?.len();
        let map = || Mapping::shared(file.as_fd(), offset as usize, len, Alignment::ANY).ok();
        is_table.then(map)?.map(|mapping| Self(mapping.into()))
    }

    pub fn head(&self) -> &Entry {
        &self.0[0]
    }

    /// The entry of the node's PE that has this index.
    pub fn entry(&self, index: usize) -> &Entry {
        &self.0[1 + index]
    }

    /// The entries of the PEs that have joined.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        let pes = self.head().node_size.load(Relaxed) as usize;
        self.0[1..].iter().take(pes).filter(|entry| entry.process.load(Relaxed) != 0)
    }

    /// Whether the job has no other node.
    pub fn is_whole_job(&self) -> bool {
        self.head().node_size.load(Relaxed) == self.head().job_size.load(Relaxed)
    }
}
