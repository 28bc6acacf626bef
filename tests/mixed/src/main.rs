//! Rust and C in one process, each on the other's symmetric memory.

use farside::{Job, Result, op};
use shmem as _;

unsafe extern "C" {
    static mut static_mailbox: i64;
    fn greet_next(dest: *mut i64, signal: *mut u64);
    fn shmem_init();
    fn shmem_finalize();
    fn shmem_malloc(size: usize) -> *mut i64;
    fn shmem_long_g(source: *const i64, pe: i32) -> i64;
}

/// # Safety
/// The C library is initialized, and `from_c` is its block of one `long`.
unsafe fn trade(job: &Job, from_c: *mut i64) -> Result<()> {
    // It is large, so that it lies beyond all that C has allocated.
    let (array, arrived) = (job.array::<i64>(1 << 20)?, job.signal()?);
    let previous = (job.pe() + job.pes() - 1) % job.pes();
    // SAFETY: the caller's promise. All the addresses are symmetric, and none is lent as a slice.
    unsafe {
        greet_next(array.slice(array.len() - 1..).as_ptr(), arrived.as_ptr());
        arrived.wait_for(1);
        assert_eq!(array.own().at(array.len() - 1).get(), previous as i64);

        for address in [from_c, &raw mut static_mailbox] {
            let slice = job.slice_from_raw_parts(address, 1)?;
            slice.own().at(0).put(2);
            job.world().reduce(slice, slice, op::sum)?;
            job.barrier()?;
            assert_eq!(shmem_long_g(address, previous as i32), 2 * job.pes() as i64);
        }
        let error = job.slice_from_raw_parts(&mut 0, 1).unwrap_err();
        assert!(error.to_string().contains("is on the stack"), "{error}");
    }
    job.barrier()
}

fn main() -> Result<()> {
    // SAFETY: there is one thread, and every PE makes the same calls.
    unsafe {
        farside::run(|job| {
            shmem_init();
            trade(job, shmem_malloc(8))?;
            shmem_finalize();
            job.barrier()
        })?;

        shmem_init();
        let block = shmem_malloc(8);
        for _ in 0..2 {
            farside::run(|job| trade(job, block))?;
        }
        assert!(shmem_long_g(block, 0) > 0);
        shmem_finalize();
    }
    println!("passed");
    Ok(())
}
