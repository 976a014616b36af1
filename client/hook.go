package client

import "github.com/rankmesh/rankmesh/server"

// A Hook sees every accepted call begin and end, as MPI's profiling interface
// does. Install it with [Config].Hooks. It has two methods:
//
//	Begin(ctx context.Context, call CallInfo) context.Context
//	End(ctx context.Context, call CallInfo, elapsed time.Duration, err error)
//
// End gets the context that Begin returned. They run concurrently for different
// communicators, and must not make calls of their own.
type Hook = server.Hook

// CallInfo describes a call to a [Hook]: its collective, algorithm, label, type,
// operator and sizes, and where it stands among the communicator's calls. See
// [server.CallInfo] for the fields.
type CallInfo = server.CallInfo
