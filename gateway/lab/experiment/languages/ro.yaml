# Parts of synthetic invoices. Nobody and nothing in them is real.
name: Romanian
instruction: Citești facturi și răspunzi pe scurt. Copiază exact numerele și datele.
facts: Factura {identifier} a fost emisă la {date}. Totalul de plată este {sum} lei.
questions:
  - Care sunt numărul facturii, data emiterii și totalul de plată?
  - Spune totalul de plată, numărul facturii și data emiterii.
  - Indică data emiterii, totalul de plată și numărul facturii.
sentences:
  - Mărfurile au fost livrate la depozit și verificate la sosire.
  - Plata se face prin transfer bancar, în termenul convenit.
  - Furnizorul rămâne proprietarul mărfurilor până la achitarea lor.
  - Coletele deteriorate se semnalează în scris transportatorului.
  - Ambalajele pot fi returnate la următoarea livrare.
  - Prețurile includ transportul, dar nu și instalarea.
  - Contabilul cumpărătorului primește o copie a acestui document.
  - Piesele de schimb sunt acoperite de garanția producătorului.
  - Întârzierea plății poate amâna comenzile următoare.
  - Comanda a fost confirmată de serviciul de achiziții.
  - Vă rugăm să menționați referința în orice scrisoare.
  - Orice neînțelegere se discută mai întâi între cele două părți.
months: [ianuarie, februarie, martie, aprilie, mai, iunie, iulie, august, septembrie, octombrie, noiembrie, decembrie]
date: "{day} {month} {year}"
thousands: "."
decimal: ","
