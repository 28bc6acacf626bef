//! MPI's window routines on Farside. The program's own MPI library, the *host*, keeps all the rest.
//!
//! Each window is a window of the engine, paired with an empty one of the host. That one supplies the
//! handle, and keeps the name, the attributes and the error handler. A call on any other handle goes to
//! the host. Modules are listed from the bottom up.
//!
//! Every exported routine is unsafe as C is: its pointers are what the MPI standard says that they are.

mod abi;

mod loader;

mod host;

mod profiler;

mod failure;

mod registry;

mod element;

mod datatype;

mod comm;

mod handshake;

mod bootstrap;

mod fabric;

mod stand_in;

mod hints;

mod win;

mod export;

mod setup;

mod create;

mod object;

mod fortran;

mod transfer;

mod epochs;

mod extensions;
