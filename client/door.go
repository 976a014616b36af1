package client

import (
	"github.com/rankmesh/rankmesh/client/internal/door"
	"github.com/rankmesh/rankmesh/server"
)

func init() {
	door.Install(door.Access[*Comm, Config]{
		ServerConfig: Config.server,
		Failed:       (*Comm).failed,
		Wrap:         func(c *server.Comm) *Comm { return newComm(local{c}) },
		Inner:        func(c *Comm) door.Inner { return c.backend },
		Reform:       (*Comm).reform,
	})
}

// failed reports whether the epoch is known to have failed. A served rank's
// driver may not know until its next call.
func (c *Comm) failed() bool {
	b, ok := c.backend.(interface{ Err() error })
	return ok && b.Err() != nil
}
