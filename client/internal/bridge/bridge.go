// Package bridge gives the packages below client what users must not see of a
// communicator, whether its rank is local or served. Every communicator passed
// here must have come from Join, Dial or Wrap.
package bridge

import (
	"context"
	"log/slog"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/internal/door"
	"github.com/rankmesh/rankmesh/membership"
	"github.com/rankmesh/rankmesh/server"
)

var access = door.Open[*client.Comm, client.Config]()

// ServerConfig returns the configuration with which Join would start a rank.
func ServerConfig(cfg client.Config) server.Config { return access.ServerConfig(cfg) }

// Failed reports, without I/O, whether c's epoch is known to have failed.
func Failed(c *client.Comm) bool { return access.Failed(c) }

// Wrap returns the SDK's handle for a communicator in this process.
func Wrap(c *server.Comm) *client.Comm { return access.Wrap(c) }

// Reform is [client.Comm.Reform] with a report of the steps that the rank holds.
func Reform(ctx context.Context, c *client.Comm, progress membership.Progress) (*client.Comm, error) {
	return access.Reform(c, ctx, progress)
}

// Verdict returns what was decided about the last step when c's epoch opened.
func Verdict(c *client.Comm) membership.Verdict { return access.Inner(c).Verdict() }

// Wanted reports, without I/O, whether a newcomer waits or a member has asked
// to reform.
func Wanted(c *client.Comm) bool { return access.Inner(c).Wanted() }

// Finish records that the run is complete.
func Finish(ctx context.Context, c *client.Comm, progress membership.Progress) error {
	return access.Inner(c).Finish(ctx, progress)
}

// Abort ends the epoch. The other ranks get [client.ErrAborted] with the reason.
func Abort(c *client.Comm, reason string) { access.Inner(c).Abort(client.ErrAborted, reason) }

// Logger returns the rank's logger.
func Logger(c *client.Comm) *slog.Logger { return access.Inner(c).Logger() }
