//! What a host of a fleet needs to start with the store down.
