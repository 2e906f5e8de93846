//! Throwaway networks for running the `limiter` binary against a real kernel.
