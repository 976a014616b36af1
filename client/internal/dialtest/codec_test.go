package dialtest

import (
	"context"
	"errors"
	"testing"

	"google.golang.org/grpc/encoding"

	"github.com/rankmesh/rankmesh/client"
)

// An ownCodec knows only its program's messages, as one for generated code may.
type ownCodec struct{}

var errNotOurs = errors.New("the program's codec was given a message of rankmesh")

func (ownCodec) Name() string                { return "proto" }
func (ownCodec) Marshal(any) ([]byte, error) { return nil, errNotOurs }
func (ownCodec) Unmarshal([]byte, any) error { return errNotOurs }

func TestAProgramMayRegisterItsOwnCodecAsProto(t *testing.T) {
	stock := encoding.GetCodecV2("proto")
	encoding.RegisterCodec(ownCodec{})
	t.Cleanup(func() { encoding.RegisterCodecV2(stock) })
	joinedAndDialled(t, func(ctx context.Context, c *client.Comm) error {
		return errors.Join(count(ctx, c, 2), client.Bcast(ctx, c, make([]byte, 1<<20), 1))
	})
}
