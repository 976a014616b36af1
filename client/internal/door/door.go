// Package door lets package client hand unexported functions to package
// bridge. It exists because bridge imports client, and so cannot be imported by it.
package door

import (
	"context"
	"log/slog"

	"github.com/rankmesh/rankmesh/membership"
	"github.com/rankmesh/rankmesh/server"
)

// Inner is the part of a communicator that users do not see.
type Inner interface {
	Verdict() membership.Verdict
	Wanted() bool
	Finish(ctx context.Context, progress membership.Progress) error
	Abort(class error, reason string)
	Logger() *slog.Logger
}

// Access holds the functions. C is *client.Comm and F is client.Config, which
// cannot be named here.
type Access[C, F any] struct {
	ServerConfig func(F) server.Config
	Failed       func(C) bool
	Wrap         func(*server.Comm) C
	Inner        func(C) Inner
	Reform       func(C, context.Context, membership.Progress) (C, error)

	_ struct{}
}

var installed any

// Install is called once, while package client is initialized.
func Install[C, F any](a Access[C, F]) { installed = a }

// Open returns what was installed.
func Open[C, F any]() Access[C, F] {
	a, _ := installed.(Access[C, F])
	return a
}
