// An HTTP server under the load of its own clients. It prints how long each call of handle and of audit takes by its
// own clock. Every call of handle sleeps; no two calls of audit overlap.
package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync"
	"time"
)

var sink int

//go:noinline
func compute(rounds int) {
	for i := 0; i < rounds; i++ {
		sink += i * i
	}
}

// Two goroutines that are preempted in the same function cannot be told apart, so audit does not use compute.
//
//go:noinline
func scan(rounds int) {
	for i := 0; i < rounds; i++ {
		sink ^= i * i
	}
}

//go:noinline
func handle(w http.ResponseWriter) {
	compute(2000)
	time.Sleep(5 * time.Millisecond)
	io.WriteString(w, "hello\n")
}

//go:noinline
func audit(pause time.Duration) {
	time.Sleep(pause)
	// Long enough to be preempted by a signal.
	scan(3000000)
}

//go:noinline
func recovers() {
	defer func() { recover() }()
	var missing *int
	sink += *missing
}

func timed(name string, call func()) {
	start := time.Now()
	call()
	fmt.Printf("%s %d\n", name, time.Since(start).Nanoseconds())
}

func serve(w http.ResponseWriter, _ *http.Request) {
	recovers()
	timed("handle", func() { handle(w) })
}

func client(url string, requests int, done *sync.WaitGroup) {
	own := http.Client{Transport: &http.Transport{}}
	for i := 0; i < requests; i++ {
		response, err := own.Get(url)
		if err != nil {
			panic(err)
		}
		io.Copy(io.Discard, response.Body)
		response.Body.Close()
	}
	done.Done()
}

// http-server CLIENTS REQUESTS
func main() {
	clients, _ := strconv.Atoi(os.Args[1])
	requests, _ := strconv.Atoi(os.Args[2])
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	go http.Serve(listener, http.HandlerFunc(serve))
	var done sync.WaitGroup
	for i := 0; i < clients; i++ {
		done.Add(1)
		go client("http://"+listener.Addr().String(), requests, &done)
	}
	for i := 1; i <= 5; i++ {
		timed("audit", func() { audit(time.Duration(i) * 40 * time.Millisecond) })
	}
	done.Wait()
}
