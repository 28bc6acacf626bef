//! Values that must not cross threads or PEs. A comment gives the error that its line must get.

use farside::Result;

fn send(_: impl Send) {}

fn main() -> Result<()> {
    farside::run(|job| {
        let (array, lock, team) =
            (job.array::<u8>(1)?, job.new_lock()?, job.world().split_2d(1)?.0);
        let (shared, _private) = (team.context()?, job.context().private()?);
        #[cfg(feature = "mistakes")]
        {
            send(&_private); // E0277
            send(_private.on(&array, 0)); // E0277
            send(_private); // E0277
            send(job); // E0277
            send(&team); // E0277
            send(lock.acquire()); // E0277
            job.array::<&u8>(1)?; // E0277
            job.array::<bool>(1)?; // E0277
            let _: &[u8] = &array; // E0308
        }
        send((&array, &lock, &shared, job.context(), &job.signal()?, &job.cell(0)?));
        send((array, lock, shared, team, job.channel::<u8>(1, 1, None)?));
        Ok(())
    })
}
