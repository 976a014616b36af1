package client

import "github.com/rankmesh/rankmesh/server"

// Config says how to [Join] a job; [server.Config] describes its fields. A zero
// field is read from its variable, so the zero Config suits `rankmesh run` and
// the Helm chart. With nothing set at all the process is a world of one and
// needs no etcd.
type Config = server.Config

// TLS names PEM files in its fields Cert, Key and CA, which are read again for
// every new connection. ServerName, if set, is a name that the other end's
// certificate must bear.
type TLS = server.TLS
