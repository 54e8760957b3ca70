from gateway.cli import app

app(prog_name="spyre-gateway")
