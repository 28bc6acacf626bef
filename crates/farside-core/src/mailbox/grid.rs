//! Which way an item travels.
//!
//! In a small team each rank has a link to every rank. A larger team is laid out in rows, and a rank has links only to its
//! row and its column. An item for any other rank goes along the row, and is forwarded along the column.
//!
//! Invariant: items that are still to be forwarded have links of their own. So a rank that cannot forward holds up no item that
//! a handler could take, and the waits for credit form no cycle.

/// The largest team in which no item is forwarded.
const MAX_DIRECT: usize = 64;

/// One rank's view of the layout. Its links are numbered: those of its row, those of its column, and then both again for items that are to be forwarded.
#[derive(Clone, Copy)]
pub struct Grid {
    size: usize,
    width: usize,
    row: usize,
    column: usize,
    /// The places in a row and in a column together.
    neighbours: usize,
}

impl Grid {
    /// A row is made of whole nodes of `node_size` ranks, unless that would make it too long.
    pub fn new(size: usize, node_size: usize, rank: usize) -> Self {
        let root = size.isqrt();
        let width = match size {
            ..=MAX_DIRECT => size,
            _ if node_size <= 2 * root => root.next_multiple_of(node_size),
            _ => root,
        };
        let neighbours = if width == size { size } else { width + size.div_ceil(width) };
        Self { size, width, row: rank / width, column: rank % width, neighbours }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether link `r` leads to rank `r`.
    pub fn is_direct(&self) -> bool {
        self.width == self.size
    }

    pub fn links(&self) -> usize {
        if self.is_direct() { self.neighbours } else { 2 * self.neighbours }
    }

    /// The link from this rank to itself.
    pub fn own_link(&self) -> usize {
        self.column
    }

    /// Whether the items on a link are to be forwarded.
    pub fn forwards(&self, link: usize) -> bool {
        link >= self.neighbours
    }

    /// The link on which an item for `rank` leaves and, if it is to be forwarded, the link on which the forwarder sends it.
    #[inline]
    pub fn route(&self, rank: usize) -> (usize, Option<usize>) {
        let (row, column) = (rank as u32 / self.width as u32, rank as u32 % self.width as u32);
        let (row, column) = (row as usize, column as usize);
        let (along_row, along_column) = (column, self.width + row);
        if row == self.row {
            (along_row, None)
        } else if column == self.column {
            (along_column, None)
        } else if self.row * self.width + column < self.size {
            (self.neighbours + along_row, Some(along_column))
        } else {
            // The last row is too short.
            (self.neighbours + along_column, Some(along_row))
        }
    }

    /// The rank at the other end of a link, and its number for that link.
    pub fn peer(&self, link: usize) -> (usize, usize) {
        let place = link % self.neighbours;
        let (rank, back) = match place.checked_sub(self.width) {
            None => (self.row * self.width + place, self.column),
            Some(row) => (row * self.width + self.column, self.width + self.row),
        };
        (rank, link - place + back)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::MAX_JOB;

    #[test]
    fn every_item_arrives_in_two_hops_over_few_links() {
        let mut random = fastrand::Rng::with_seed(18);
        for size in (1..300).chain([4096, 10_403, 99_991, MAX_JOB]) {
            for node_size in [1, 3, 16, 56, 128, 4096] {
                for _ in 0..200 {
                    let (from, to) = (random.usize(..size), random.usize(..size));
                    let hop = |rank, link| {
                        let (peer, back) = Grid::new(size, node_size, rank).peer(link);
                        assert!(peer < size);
                        assert_eq!(Grid::new(size, node_size, peer).peer(back), (rank, link));
                        peer
                    };
                    let grid = Grid::new(size, node_size, from);
                    let (link, next) = grid.route(to);
                    assert_eq!(grid.forwards(link), next.is_some());
                    assert!(next.is_none_or(|next| !grid.forwards(next) && next < 1 << 12));
                    assert_eq!(next.into_iter().fold(hop(from, link), hop), to);
                    assert!(grid.links() <= MAX_DIRECT.max(5 * size.isqrt() + 4));
                    assert!(2 * grid.links() <= crate::window::max_counters(size));
                }
            }
        }
    }
}
